"""The stages, in the order of their worth, with each check's limit in seconds."""

from functools import partial

from gpu import compiled, measures, suites, training
from gpu.report import Check, Lines, Stage
from gpu.workplace import RELATIVES, Workplace

FALLBACKS = ("CUDNN", "TENSOR_CORES", "FAST_CELLS", "GRAPHS", "NVML", "REHEARSAL")
COMPARED = ("vgg16", *RELATIVES)
OWN_KERNELS = "Gpu/Ops.*/cell_*:Gpu/Ops.*/norm_*:Gpu/Ops.*/update_*"
IN_PYTORCH = ["card_test", "parity_test", "families_test", "sequences_test", "equations_test"]
IN_PYTORCH += ["interface_test"]
EVERY_LAUNCH = ["--metrics=gpu__time_duration.sum", "--cache-control=none"]
SECTIONS = ("SpeedOfLight", "MemoryWorkloadAnalysis", "Occupancy", "WarpStateStats")
# By their full names, since one template serves several passes.
EACH_CELL_ONCE = ["--kernel-name-base=demangled", "--kernel-id=::regex:quad_|cell_|backward_args:1"]
EACH_CELL_ONCE += [f"--section={name}" for name in SECTIONS]


def first(at: Workplace) -> Stage:
    checks = [
        Check("start-up", 25, partial(measures.start_up, at)),
        Check("op tests", 90, partial(suites.tests, at, "Gpu/Ops.*")),
        Check("op times", 25, lambda: measures.op_times(at, "vgg16", at.halves[0])),
        Check("cuDNN", 90, lambda: measures.algorithms(at, at.halves[:1])),
    ]
    return Stage("the op tests, cuDNN's candidates, start-up memory and each op's time", checks)


def parity(at: Workplace) -> Stage:
    rest = "Gpu/*-Gpu/Ops.*:Gpu/Routine*:*.Slowly*"
    checks = [
        Check("parity and plans", 120, partial(suites.tests, at, rest)),
        Check("CUDA graphs", 60, partial(suites.tests, at, "Gpu/Routine*-*.Slowly*", alone=True)),
    ]
    return Stage("small networks against the peers' records, and graphs against launches", checks)


def memory(at: Workplace) -> Stage:
    checks = [
        Check("promise", 75, partial(measures.promise, at)),
        Check("train", 90, partial(training.train_vgg16, at)),
        Check("resume", 45, partial(training.save_and_resume, at)),
    ]
    return Stage("the VGG-16 in 4 GiB, with graphs and on a folder of JPEGs", checks, True)


def against_pytorch(at: Workplace, part: str, seconds: int, about: str) -> Stage:
    compare = partial(training.against_pytorch, at, part)
    return Stage(about, [Check(name, seconds, partial(compare, name)) for name in COMPARED], True)


def speed(at: Workplace) -> Stage:
    race = training.Race(at)
    forms = {"-triton": 70, "-triton-compiled": 150, "-compiled": 180, "": 50}
    checks = [
        Check(f"spikingjelly{form}", seconds, partial(race.against, f"spikingjelly{form}"))
        for form, seconds in forms.items()
    ]
    checks += [Check("target", 1, race.verdict)]
    checks += [Check("snntorch", 60, partial(race.against, "snntorch"))]
    checks += [Check("tight budget", 30, race.tight)]
    return Stage("the VGG-16 in 16 bits beside SpikingJelly and snnTorch", checks, True)


def pytorch(at: Workplace) -> Stage:
    def run() -> Lines:
        return compiled.tests(at, ["test_spikingjelly_with_tet"] if at.rehearsal else IN_PYTORCH)

    return Stage("spikefit.compile in a PyTorch loop", [Check("tests", 150, run)], True)


def profile(at: Workplace) -> Stage:
    checks = [
        Check("bandwidth", 40, partial(measures.bandwidth, at)),
        Check("op times", 30, partial(measures.op_times, at, "vgg16", "fp32")),
        Check("op times", 30, lambda: measures.op_times(at, "sew-resnet34", at.halves[0])),
        Check("every launch", 120, partial(measures.counters, at, "launches.csv", EVERY_LAUNCH)),
        Check("cells", 120, partial(measures.counters, at, "cells.csv", EACH_CELL_ONCE)),
    ]
    return Stage("the fused kernels' bandwidth, traces and Nsight Compute's counters", checks)


def ranks(at: Workplace) -> Stage:
    checks = [
        Check("one rank", 60, partial(suites.on_ranks, at, 1, "ranks_tests")),
        Check("two on one GPU", 150, partial(suites.on_ranks, at, 2, "one_card_ranks_tests")),
        Check("several GPUs", 150, partial(suites.on_every_gpu, at)),
    ]
    return Stage("NCCL, sharding and offloading", checks)


def sanitizers(at: Workplace) -> Stage:
    patterns = {"memcheck": "Gpu/Ops.*:Gpu/Steps.*", "racecheck": OWN_KERNELS}
    patterns["synccheck"] = OWN_KERNELS
    checks = [
        Check(tool, 170, partial(suites.sanitized, at, tool, pattern))
        for tool, pattern in patterns.items()
    ]
    return Stage("the op tests under compute-sanitizer", checks)


def fallbacks(at: Workplace) -> Stage:
    switches = [f"SPIKEFIT_GPU_{name}" for name in FALLBACKS]
    checks = [Check(f"{name}=0", 80, partial(measures.fallback, at, name)) for name in switches]
    return Stage("parity and a step's time with each fallback in turn", checks)


def rest(at: Workplace) -> Stage:
    race = training.Race(at)
    checks = [
        Check("cuDNN", 200, lambda: measures.algorithms(at, at.precisions[1:])),
        Check("snntorch", 80, partial(race.against, "snntorch", "fp32")),
        Check("spikingjelly", 80, partial(race.against, "spikingjelly", "fp32")),
        Check("every plan choice", 200, partial(suites.tests, at, "Gpu/*.Slowly*", alone=True)),
    ]
    return Stage("cuDNN in the other precisions, speed in fp32, and the slow tests", checks, True)


def all_stages(at: Workplace) -> dict[str, Stage]:
    """Nothing of `at` is read until a check runs."""
    return {
        "first": first(at),
        "parity": parity(at),
        "memory": memory(at),
        "speed": speed(at),
        "layers": against_pytorch(at, "layers", 180, "full-size layers against PyTorch"),
        "steps": against_pytorch(at, "steps", 150, "whole steps against PyTorch"),
        "pytorch": pytorch(at),
        "profile": profile(at),
        "ranks": ranks(at),
        "sanitizers": sanitizers(at),
        "fallbacks": fallbacks(at),
        "rest": rest(at),
    }
