"""The one place that builds a Trainer."""

import logging
import warnings

from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DataLoader

from pmtl_lightning.config import Machine
from pmtl_lightning.errors import InputError
from pmtl_lightning.progress import say
from pmtl_lightning.training.batches import Batches, Fetch
from pmtl_lightning.training.callbacks import KeepSigterm, Logbook
from pmtl_lightning.training.episodes import Episodes
from pmtl_lightning.training.module import StageModule
from pmtl_lightning.training.ranks import Ranks, precision

GPU_LOADER_WORKERS = 2


class _Joined(LightningEnvironment):
    """The job as `Ranks` knows it, so that Lightning neither starts processes nor acts on SLURM's variables.

    Each rank passes for a node with one device, which holds however the launcher spread the ranks and their GPUs.
    """

    def __init__(self, ranks: Ranks) -> None:
        super().__init__()
        self.ranks = ranks

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def local_rank(self) -> int:
        return 0

    def node_rank(self) -> int:
        return self.ranks.rank

    def teardown(self) -> None:
        """The base class removes WORLD_SIZE from the environment."""


def fit(logbook: Logbook, fetch: Fetch, machine: Machine) -> None:
    """Train the logbook's module to the end of its schedule, from where its checkpoint left it."""
    name, module, ranks, schedule = logbook.name, logbook.module, logbook.ranks, logbook.module.schedule
    if schedule.batch_size < 2 * ranks.size and not isinstance(schedule, Episodes):
        raise InputError(
            f"{name}: BatchNorm needs 2 rows on each of the {ranks.size} devices, and batch_size, which counts all "
            f"devices, is {schedule.batch_size}. Raise it to at least {2 * ranks.size}."
        )
    say(f"{name}: {schedule.rows:,} rows, on {ranks.size} x {ranks.device.type} in {precision(machine, ranks.device)}")
    if module.steps_done < schedule.steps:
        _train(module, fetch, logbook, machine, ranks)
    module.to(ranks.device).eval()  # Lightning leaves a module on the CPU


def _train(module: StageModule, fetch: Fetch, logbook: Logbook, machine: Machine, ranks: Ranks) -> None:
    schedule = module.schedule
    on_gpu = ranks.device.type == "cuda"
    loader = DataLoader(
        Batches(schedule, fetch, ranks.rank, ranks.size),
        batch_size=None,
        sampler=range(module.steps_done, schedule.steps),
        num_workers=GPU_LOADER_WORKERS * on_gpu,
        multiprocessing_context="fork" if on_gpu else None,  # `fetch` cannot be pickled
        pin_memory=on_gpu,
    )
    ddp = DDPStrategy(gradient_as_bucket_view=True, find_unused_parameters=module.has_idle_weights)
    for logger in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(logger).setLevel(logging.WARNING)
    with warnings.catch_warnings(), logbook.progress:
        # Lightning's advice on workers, idle devices and frozen modules is for those who build the Trainer.
        warnings.filterwarnings("ignore", module="lightning")
        trainer = Trainer(
            accelerator=ranks.device.type,
            devices=[ranks.device.index] if on_gpu else 1,
            num_nodes=ranks.size,
            strategy=ddp if ranks.size > 1 else "auto",
            plugins=[_Joined(ranks)],
            precision=precision(machine, ranks.device),
            max_epochs=1,  # the loader holds every remaining step
            callbacks=[KeepSigterm(), logbook],
            default_root_dir=logbook.checkpoints.newer.parent,
            use_distributed_sampler=False,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.fit(module.train(), loader)
