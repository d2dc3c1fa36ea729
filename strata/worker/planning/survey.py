"""Finds the cards that a `--device` value offers, and what a model could have of them."""

import logging
import os

from strata.devices import choose_gpu, open_device, parse_device, usable_gpus
from strata.linux.machine import memory_bytes
from strata.worker.launch import WorkerLaunch
from strata.worker.messages import Surveyed, SurveyedDevice
from strata.worker.planning.budget import Ram, crowding_bytes, find_budget, own_bytes
from strata.worker.planning.named_machine import named_device
from strata.ze.adapter import DeviceInfo
from strata.ze.loader import affinity_mask


def survey(launch: WorkerLaunch) -> Surveyed:
    """Returns the devices on offer, with the memory that a model could have of each.

    It goes by all memory rather than what is available now, so that a resumed download gets the same answer.
    """
    logging.disable(logging.WARNING)  # the worker that loads the model will give them
    names, cards, ram = launch.device.split(","), [], 0
    total = launch.machine.ram_bytes if launch.machine else memory_bytes()
    undisturbed, whole_ram = launch.choosing(others_bytes=0), Ram(total, total)
    for name in names:
        for device, info in _offered(name, launch, alone=len(names) == 1):
            budget = find_budget(info, undisturbed, whole_ram, own_bytes(0, has_ngrams=True))
            free = 0 if budget.host_bytes is None else budget.free_bytes
            mask = affinity_mask(info.index, os.environ.get("ZE_AFFINITY_MASK")) if info.pci_address else None
            crowding = crowding_bytes(info, launch)
            cards.append(SurveyedDevice(device, free, info.pci_address, mask, info.used_bytes, crowding))
            ram = budget.free_bytes if budget.host_bytes is None else budget.host_bytes
    return Surveyed(cards, ram)


def _offered(name: str, launch: WorkerLaunch, *, alone: bool) -> list[tuple[str, DeviceInfo]]:
    """Returns the devices that one name stands for. If it is `alone`, auto and gpu mean every card."""
    if launch.machine:
        return [(name, named_device(launch.machine, name))]
    choice = parse_device(name)
    if choice.kind not in ("auto", "gpu") or not (gpus := usable_gpus(choice)):
        name = "cpu" if choice.kind == "auto" else name.strip().lower()
        return [(name, open_device(name, threads=launch.options.threads).info)]
    discrete = [index for index, gpu in enumerate(gpus) if gpu.info.discrete]
    indices = discrete if alone and choice.index is None and discrete else [choice.index or 0]
    return [(f"gpu:{index}", choose_gpu(gpus, index).info) for index in indices]
