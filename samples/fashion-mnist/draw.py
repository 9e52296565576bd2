"""Draw this folder's sample again. Usage: python draw.py FOLDER_OF_THE_FOUR_IDX_FILES"""

import sys
from collections import Counter
from pathlib import Path

from pmtl_lightning.catalog.layouts import open_data_set
from pmtl_lightning.catalog.output import write_table

if __name__ == "__main__":
    data_set = open_data_set("fashion-mnist", Path(sys.argv[1]))
    for part, per_class in (("train", 250), ("test", 50)):
        counts, rows = Counter(), []
        for row in data_set.parts[part]():
            counts[row[-1]] += 1
            rows += [row] * (counts[row[-1]] <= per_class)
        write_table(Path(__file__).with_name(f"{part}.parquet"), data_set.columns, rows)
