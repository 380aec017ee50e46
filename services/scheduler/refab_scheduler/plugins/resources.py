"""Filters for a node's size, and for what is free on it."""

from collections.abc import Mapping
from itertools import compress

import numpy as np

from refab.plugins import Change, Column, Cycle, Mask, Plugin, Rejection, Shape, Submission
from refab_common.tree import WHOLE, millis
from refab_common.units import MIB, format_size, plural

WAIT = "it starts when running jobs end"


def ask_for(**values: float) -> Change | None:
    """Less of something, if that leaves any."""
    words = (
        f"--memory {format_size(int(value))}" if name == "memory_bytes" else f"--{name} {value:g}"
        for name, value in values.items()
    )
    return Change(" ".join(words), values) if values and all(values.values()) else None


def round_down(size: int) -> int:
    """To a size that is printed exactly."""
    unit = 1024 * MIB if size >= 4096 * MIB else MIB
    return min(size // unit * unit, size if size < 1024 * MIB else size // (512 * MIB) * 512 * MIB)


def best_row(column: Column, among: Mask) -> int:
    rows = among.nonzero()[0]
    return int(rows[column[rows].argmax()])


class NodeReady(Plugin):
    code, stage, lasting = "node-not-ready", 10, True

    def setup(self) -> None:
        self._layout = -1
        self._ready: Mask | None = None

    def filter(self, cycle: Cycle, among: Mask) -> Mask | None:
        if self._layout != self.cluster.layout:
            self._layout, ready = self.cluster.layout, self.cluster.ready > 0
            self._ready = None if len(ready) and ready.all() else ready
        return self._ready

    def explain(self, cycle: Cycle, among: Mask) -> Rejection:
        message = "no other node is ready" if cycle.fitting else "no node is ready"
        advice = "start a worker; `refab nodes` shows each node's state"
        return Rejection(message if self.cluster.hosts else "the cluster has no nodes", advice)


class LargeEnough(Plugin):
    code, stage, lasting = "too-large", 16, True

    def setup(self) -> None:
        self._layout, self._least_millicpus, self._least_memory = -1, 0, 0

    def _fits_every_node(self, shape: Shape) -> bool:
        cluster = self.cluster
        if cluster.hosts and self._layout != cluster.layout:
            self._layout = cluster.layout
            self._least_millicpus, self._least_memory = int(cluster.millicpus.min()), int(cluster.memory.min())
        small = millis(shape.cpus) <= self._least_millicpus and shape.memory_bytes <= self._least_memory
        return small and not (shape.gpus or shape.gang)

    def admit(self, submission: Submission) -> str | None:
        if self._fits_every_node(submission.shape):
            return None
        shape, ready = submission.shape, self.cluster.ready > 0
        if not ready.any() or self._capacity(shape)[ready].sum() >= (shape.gang or 1):
            return None
        needs = self.explain(Cycle(shape), ready).message
        return f"the job {needs}; it will wait for a larger {'cluster' if shape.gang else 'node'}"

    def _capacity(self, shape: Shape) -> Column:
        cluster = self.cluster
        room = np.minimum(cluster.millicpus // millis(shape.cpus), cluster.memory // shape.memory_bytes)
        if shape.gpus:
            shares = cluster.gpus * (WHOLE // min(millis(shape.gpus), WHOLE))
            return np.minimum(room, shares // max(1, int(shape.gpus)))
        return room

    def filter(self, cycle: Cycle, among: Mask) -> Column | None:
        return None if self._fits_every_node(cycle.shape) else self._capacity(cycle.shape)

    def explain(self, cycle: Cycle, among: Mask) -> Rejection:
        shape, cluster, advice = cycle.shape, self.cluster, "cancel it and ask for less, or add a larger node"
        if held := int(self._capacity(shape)[among].sum()):
            return Rejection(f"needs room for {shape.gang} members, but the nodes hold {held}", advice)
        asked = {"cpus": shape.cpus, "memory_bytes": shape.memory_bytes, "gpus": shape.gpus}
        sizes = {"cpus": cluster.millicpus / WHOLE, "memory_bytes": cluster.memory, "gpus": cluster.gpus}
        most = {name: column[among].max().item() for name, column in sizes.items()}
        largest = "the largest node" if among.sum() == cluster.ready.sum() else "the largest node that it may use"
        short = [
            f"{_amount(name, asked)}{' of memory' * (name == 'memory_bytes')}, but {largest} has {_amount(name, most)}"
            for name in asked
            if asked[name] > most[name]
        ]
        if not short:
            names = [name for name in asked if asked[name]]
            wanted, offered = (", ".join(_amount(name, side) for name in names) for side in (asked, most))
            short = [f"{wanted}, but no one node has all that; the most are {offered}"]
        row = best_row(np.sum([np.minimum(sizes[name] / asked[name], 1) for name in asked if asked[name]], 0), among)
        has = {name: sizes[name][row].item() for name in asked if sizes[name][row] < asked[name]}
        miss = f"{cluster.hosts[row].node.name} has {' and '.join(_amount(name, has) for name in has)}"
        less = {name: round_down(value) if name == "memory_bytes" else value for name, value in has.items()}
        return Rejection("needs " + "; needs ".join(short), advice, nearest_miss=miss, change=ask_for(**less))


def _amount(name: str, amounts: Mapping[str, float]) -> str:
    return format_size(int(amounts[name])) if name == "memory_bytes" else plural(amounts[name], name[:3].upper())


class GpuModel(Plugin):
    code, stage, lasting = "no-gpu-model", 18, True

    def filter(self, cycle: Cycle, among: Mask) -> Column | None:
        if not (gpus := cycle.shape.gpus):
            return None
        working: Column = (self.cluster.free_gpus(cycle.shape.gpu_model) >= 0).sum(axis=1)
        return working * (WHOLE // min(millis(gpus), WHOLE)) // max(1, int(gpus))

    def explain(self, cycle: Cycle, among: Mask) -> Rejection:
        shape, hosts = cycle.shape, compress(self.cluster.hosts, among)
        models = sorted({gpu.model for host in hosts for gpu in host.node.gpus if not gpu.fault})
        wanted = plural(shape.gpus, "working GPU") + (f" of model {shape.gpu_model}" if shape.gpu_model else "")
        message = f"needs {wanted}, and no node has that; the models are {', '.join(models[:8]) or 'all faulty'}"
        change = Change("no --gpu-model", {"gpu_model": None}) if shape.gpu_model else None
        return Rejection(message, "`refab nodes` lists the GPUs", change=change)


class GpusFree(Plugin):
    code, stage, crowding = "gpus-busy", 62, True

    def filter(self, cycle: Cycle, among: Mask) -> Column | None:
        if not (gpus := cycle.shape.gpus):
            return None
        free = np.maximum(self.cluster.free_gpus(cycle.shape.gpu_model), 0)
        shares: Column = (free // min(millis(gpus), WHOLE)).sum(axis=1)
        return shares // max(1, int(gpus))

    def explain(self, cycle: Cycle, among: Mask) -> Rejection:
        shape, table = cycle.shape, self.cluster.free_gpus(cycle.shape.gpu_model)
        # Fractions cannot be added up across GPUs.
        free = np.maximum((table == WHOLE).sum(axis=1) * WHOLE, table.max(axis=1))
        most = free[row := best_row(free, among)].item() / WHOLE
        message = f"needs {plural(shape.gpus, 'GPU')}, and the most free on one node is {most:g}"
        miss = f"{self.cluster.hosts[row].node.name} has {plural(most, 'GPU')} free"
        return Rejection(message, WAIT, nearest_miss=miss, change=ask_for(gpus=most))


class CpusFree(Plugin):
    code, stage, crowding = "cpus-busy", 63, True

    def filter(self, cycle: Cycle, among: Mask) -> Column:
        return self.cluster.free_millicpus // millis(cycle.shape.cpus)

    def explain(self, cycle: Cycle, among: Mask) -> Rejection:
        row = best_row(self.cluster.free_millicpus, among)
        most = max(0, int(self.cluster.free_millicpus[row])) / WHOLE
        message = f"needs {plural(cycle.shape.cpus, 'CPU')}, and the most free on one node is {most:g}"
        miss = f"{self.cluster.hosts[row].node.name} has {plural(most, 'CPU')} free"
        return Rejection(message, WAIT, nearest_miss=miss, change=ask_for(cpus=most))


class MemoryFree(Plugin):
    code, stage, crowding = "memory-busy", 64, True

    def filter(self, cycle: Cycle, among: Mask) -> Column:
        return self.cluster.free_memory // cycle.shape.memory_bytes

    def explain(self, cycle: Cycle, among: Mask) -> Rejection:
        row = best_row(self.cluster.free_memory, among)
        most = max(0, int(self.cluster.free_memory[row]))
        asked, free = format_size(cycle.shape.memory_bytes), format_size(most)
        message = f"needs {asked} of memory, and the most free on one node is {free}"
        miss = f"{self.cluster.hosts[row].node.name} has {free} free"
        return Rejection(message, WAIT, nearest_miss=miss, change=ask_for(memory_bytes=round_down(most)))
