"""A run: settings and data, trained once, resumed after a kill, and reused when finished."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path

import safetensors.torch
import torch
from filelock import FileLock, Timeout
from torch import nn

from .. import files
from ..checks import some
from ..data.batches import Images
from ..data.dataset import Data
from ..models import anchored
from ..models.backbones import SMALL, is_pooled
from ..models.network import Network
from . import anchoring, hardware, records
from .features import Features, weights_digest
from .loop import NUMERICS, Feed, Learner, Trainer
from .records import Record
from .settings import Settings


class Busy(Exception):
    """Another process is training this run."""


class Run:
    """`base` gives weights for the network's `features` to start from, in place of random or published ones."""

    def __init__(self, data: Data, settings: Settings, device: str = "auto", base: nn.Module | None = None) -> None:
        data.require_trainable()
        self.data, self.base, self.device = data, base, hardware.choose_device(device)
        self.settings = replace(settings, precision=settings.precision_on(self.device))
        if settings.frozen and not settings.pretrained and base is None:
            raise ValueError("frozen=True would freeze random weights. Use a pretrained backbone.")
        self.start = weights_digest(self._untrained().features) if settings.pretrained or base is not None else None
        self.format = settings.format(data)
        # A file that was damaged after a run began does not make a new run: the old one goes on without it.
        self.digest = next(filter(self._has_begun, data.digests), data.digest)
        self.folder = self._folder(self.digest)
        self.name = self.folder.name

    def _folder(self, digest: str) -> Path:
        """Named by content, so a renamed copy of the data gives the same run."""
        settings, train = self.settings, self.data.train
        # Only what differs from the defaults counts, so that a new option leaves finished runs their names.
        chosen = dict(asdict(settings).items() - asdict(Settings()).items() - {("crop", True)})
        if settings.backbone not in SMALL and (not settings.crop or self.format.squash):
            chosen["view"] = "squashed" if settings.crop else "whole"  # unmarked, it is timm's centre crop
        if settings.head == "anchored":
            chosen["penalty"] = anchored.terms(is_pooled(settings.backbone))
        if train.white:
            chosen["white"] = train.white
        if settings.set_aside and (tied := train.groups != train.hashes).any():
            chosen["groups"] = sorted(zip(train.hashes[tied].tolist(), train.groups[tied].tolist(), strict=True))
        identity = files.fingerprint([chosen, digest, self.start, NUMERICS])
        name = f"{settings.architecture}-{settings.head}-seed{settings.seed}-{identity}"
        return files.runs_folder() / re.sub(r"[^\w.-]", "_", name)

    def _has_begun(self, digest: str) -> bool:
        return any((self._folder(digest) / name).exists() for name in ("checkpoint.pt", "record.json"))

    def __str__(self) -> str:
        settings = self.settings
        base = "frozen " if settings.frozen else "pretrained " if self.start else ""
        return (
            f"{base}{settings.backbone} with the {settings.head} head on {self.data.name}: "
            f"{len(self.data.train) - settings.set_aside:,} images at {self.format.height}x{self.format.width}, "
            f"{settings.epochs} epochs, seed {settings.seed}, {settings.precision} on {self.device.type}"
        )

    def _untrained(self) -> Network:
        if self.base is None:
            return self.settings.network(self.data)
        # With the plain seed, the head could be the very one that this base was trained to suit.
        network = replace(self.settings, seed=self.settings.seed ^ 2**31).network(self.data)
        network.features.load_state_dict(self.base.state_dict())
        return network

    @property
    def finished(self) -> bool:
        return (self.folder / "record.json").exists() and (self.folder / "weights.safetensors").exists()

    def record(self) -> Record:
        try:
            return Record.read(self.folder / "record.json")
        except ValueError as error:
            raise ValueError(f"{error}. To train it again, delete {self.folder}.") from error

    def network(self) -> Network:
        """The finished run's network."""
        network = self.settings.build(self.format, len(self.data.classes), weights=False)
        try:
            network.load_state_dict(safetensors.torch.load_file(self.folder / "weights.safetensors"))
        except safetensors.SafetensorError as error:
            raise ValueError(f"The weights in {self.folder} are damaged. Delete that folder to train again.") from error
        return network.eval()

    def finish(self, verbose: bool = True, wait: bool = True) -> Record:
        """Train whatever is left. If another process is at it, wait for that one, or raise Busy."""
        with self._claim(verbose, wait) as pending:
            if verbose and hardware.is_first_process():
                print(f"{'Training' if pending else 'Reusing'} {self}.", flush=True)
            if pending:
                self._train(verbose)
        return self.record()

    @contextmanager
    def _claim(self, verbose: bool, wait: bool) -> Iterator[bool]:
        """Yields whether there is work to do. The system frees the lock of a killed process."""
        fabric = hardware.launch(self.device, self.settings.precision)
        if fabric.broadcast(self.finished):  # needs no lock, and so no right to write
            yield False
            return
        files.make_for_runs(self.folder)
        lock = FileLock(self.folder / "lock")
        if fabric.is_global_zero:
            try:
                lock.acquire(blocking=False)
            except Timeout:
                if not wait:
                    raise Busy(self.name) from None
                if verbose:
                    print(f"Waiting for another process that is training {self.name}.", flush=True)
                lock.acquire()
        try:
            yield fabric.broadcast(not self.finished)
            fabric.barrier()
        finally:
            lock.release()

    def _train(self, verbose: bool) -> None:
        data, settings = self.data, self.settings
        fabric = hardware.launch(self.device, settings.precision)
        environment = records.environment(fabric.device, fabric.world_size)
        data.require_intact()
        skipped = set(data.unreadable if self.digest != data.digest else ())
        network = self._untrained()
        checkpoint = self.folder / "checkpoint.pt"
        if self.base is None and (settings.frozen or not checkpoint.exists()):
            settings.calibrate(network.features, data)
        sources = [
            Features(network.features, split, self.format, fabric.device, verbose and fabric.is_global_zero)
            if settings.frozen
            else Images(split, self.format, fabric.device, skipped)
            for split in (data.train, data.test)
        ]
        is_aside = data.train.set_aside(settings.set_aside)[data.train.order]
        train = Feed(sources[0], torch.from_numpy(data.train.order[~is_aside]))
        test = Feed(sources[1], torch.from_numpy(data.test.order))
        learner = Learner(nn.Identity() if settings.frozen else network.features, network.head)
        if not checkpoint.exists():
            anchoring.start(learner.to(fabric.device), train, data.train.labels, settings, self.start is not None)
        trainer = Trainer(learner, settings, fabric, verbose)
        environments = trainer.fit(train, test, checkpoint, environment)
        if fabric.broadcast(fabric.is_global_zero and anchoring.settle(learner, train, settings)):
            trainer.rescore(test)
            environments += [] if environment in environments else [environment]
        everyones = [skipped] * fabric.world_size
        if fabric.world_size > 1:
            torch.distributed.all_gather_object(everyones, everyones[0])
        if lost := sorted(set().union(*everyones)):
            warnings.warn(f"Skipped {len(lost)} images that became unreadable:\n{some(lost)}", stacklevel=4)
        if not fabric.is_global_zero:
            return
        with files.atomically(self.folder / "weights.safetensors") as scratch:
            scratch.write_bytes(safetensors.torch.save(network.tensors()))
        sizes = {"classes": len(data.classes), "train": len(data.train), "test": len(data.test)}
        Record(
            name=self.name,
            numerics=NUMERICS,
            settings=settings,
            data={"name": data.name, "digest": self.digest} | sizes,
            start=self.start,
            parameters=sum(parameter.numel() for parameter in network.parameters()),
            environments=environments,
            skipped=lost,
            history=trainer.history,
        ).write(self.folder / "record.json")
        checkpoint.unlink()
