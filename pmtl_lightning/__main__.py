from pmtl_lightning.cli import main

main()
