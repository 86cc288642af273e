"""Holds a build to what a release offered: survey.py RELEASE BUILD [SOURCES]

RELEASE is a folder with that release's header, example programs, model files and facts.txt. A fact
is a line that must stay true: a flag, a JSON key and its type, a constant, a Python name, a model's
size or what a program prints. Given the release's own BUILD and SOURCES, this writes facts.txt.
"""

import ast
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
COMMANDS = ["train", "eval", "predict", "report", "check-data", "doctor"]
CPU = ["--device", "cpu", "--threads", "1"]
# Objects whose keys are users' names, or the model's own.
OPEN_ENDED = {"firing_rates", "gradient_norms", "model_file"}
ONE_PIXEL = b"GIF87a\1\0\1\0\200\0\0%c%c%c\0\0\0,\0\0\0\0\1\0\1\0\0\2\2D\1\0;"


def output(*command, statuses=(0,)):
    done = subprocess.run(command, capture_output=True, text=True, timeout=100, check=False)
    assert done.returncode in statuses, f"{command} ended with {done.returncode}: {done.stderr}"
    return done.stdout


def keys(path, value):
    if isinstance(value, list):
        for item in value:
            yield from keys(f"{path}[]", item)
    elif isinstance(value, dict) and path.rpartition(".")[2] not in OPEN_ENDED:
        for key, item in value.items():
            yield from keys(f"{path}.{key}", item)
    else:
        yield f"key {path}"
        if value is not None:
            yield f"key {path}: {type(value).__name__.replace('int', 'float')}"


def flags(spikefit, memplan):
    programs = {"memplan": [memplan]} | {name: [spikefit, name] for name in COMMANDS}
    for name, command in programs.items():
        for flag in re.findall(r"^  (?:-\w, )?(--[\w-]+)", output(*command, "--help"), re.M):
            yield f"flag {name} {flag}"


def plans(memplan, models):
    for model in sorted(models.iterdir()):
        plan = json.loads(output(memplan, model, *CPU, "--budget", "200GiB", "--json"))
        yield f"model {model.name} has {plan['parameters']} parameters"
    for more in (
        [*CPU, "--budget", "1MiB"],
        [*CPU, "--budget", "100MiB", "--max-batch", "--max-timesteps", "--measure"],
        ["--card", "v100-32gb", "--ranks", "2"],
    ):
        text = output(memplan, models / "fashion.json", *more, "--json", statuses=(0, 3))
        yield from keys("memplan", json.loads(text))


def run_files(spikefit, model):
    for shade in (0, 255):
        Path(f"images/{shade}").mkdir(parents=True)
        for index in range(4):
            Path(f"images/{shade}/{index}.gif").write_bytes(ONE_PIXEL % (shade, shade, index))
    data = ["--data", "images", *CPU]
    trained = output(
        spikefit, "train", model, *data, "--out", "run", "--val-split", "0.25", "--json"
    )
    yield from keys("train", json.loads(trained))
    yield from (f"file {path.name}" for path in Path("run").glob("[!.]*"))
    yield from keys("run.json", json.loads(Path("run/run.json").read_text()))
    for line in Path("run/metrics.jsonl").read_text().splitlines():
        yield from keys("metrics.jsonl", json.loads(line))
    weights = ["--weights", "run/model.safetensors"]
    yield from keys("eval", json.loads(output(spikefit, "eval", model, *weights, *data, "--json")))
    checked = output(spikefit, "check-data", model, "--data", "images", "--json")
    yield from keys("check-data", json.loads(checked))
    output(spikefit, "predict", model, *weights, *data, "--out", "classes.csv")
    columns = Path("classes.csv").read_text().splitlines()[0].split(",")
    yield from (f"column {index} of predict's CSV is {name}" for index, name in enumerate(columns))


def compiled(source, headers, build):
    compiler = shlex.split(f"{os.environ.get('CC', 'cc')} {os.environ.get('LDFLAGS', '')}")
    library = [f"-L{build}/src", f"-Wl,-rpath,{build}/src", "-lspikefit"]
    flags = shlex.split(os.environ.get("SFIT_SANITIZE", ""))
    output(*compiler, *flags, f"-I{headers}", source, *library, "-o", source.stem)
    return f"./{source.stem}"


def programs(release, build):
    """They are compiled with the release's header, and run on the build's library."""
    train, stream, plan = (
        compiled(release / "programs" / f"{name}.c", release, build)
        for name in ("train", "stream", "plan")
    )
    if re.search(r"^step 200: .* 3[0-2] of 32 right", output(train, "w.safetensors"), re.M):
        yield "program train learns"
    yield f"program stream prints {output(stream)!r}"
    if re.search("^fits", output(plan, release / "models/vgg16.json", "4GiB"), re.M):
        yield "program plan fits the VGG-16"


def declarations(release, headers, build):
    """The release's functions are declared again after the present ones, so they must agree."""
    header = re.sub(r"/\*.*?\*/", "", (release / "spikefit.h").read_text(), flags=re.S)
    functions = re.findall(r"^SFIT_API [^;]*;", header, re.M)
    members = "".join(re.findall(r"enum \w+ {(.*?)}", header, re.S))
    names = [re.search(r"(\w+)\(", function)[1] for function in functions]
    lines = ["#include <spikefit.h>", "#include <stdio.h>", *functions, "int main(void) {"]
    lines += [
        f'printf("constant {name} = %d\\n", {name});'
        for name in re.findall(r"(?:^|,)\s*(SFIT_\w+)", members)
    ]
    lines += [f'{{ void *volatile f = {name}; if (f) puts("function {name}"); }}' for name in names]
    Path("declared.c").write_text("\n".join([*lines, "}"]))
    yield from output(compiled(Path("declared.c"), headers, build)).splitlines()


def signature(name, function):
    given = function.args
    yield f"python {name}"
    for index, argument in enumerate(given.args):
        optional = index >= len(given.args) - len(given.defaults)
        yield f"python {name} takes {argument.arg} at {index}"
        yield from [f"python {name} does without {argument.arg}"] * optional
    yield from (f"python {name} takes {a.arg} by name" for a in given.args + given.kwonlyargs)


def python_names(package):
    """Read from the source, which needs no PyTorch."""
    exported = (package / "__init__.py").read_text()
    for module, names in re.findall(r"^from \.(\w+) import (.*)", exported, re.M):
        for node in ast.parse((package / f"{module}.py").read_text()).body:
            if getattr(node, "name", None) not in names.split(", "):
                continue
            if isinstance(node, ast.FunctionDef):
                yield from signature(node.name, node)
                continue
            yield f"python {node.name}"
            for member in node.body:
                if isinstance(member, ast.FunctionDef) and not member.name.startswith("_"):
                    yield from signature(f"{node.name}.{member.name}", member)
                elif isinstance(member, ast.AnnAssign) and not member.target.id.startswith("_"):
                    yield f"python {node.name}.{member.target.id}"


def survey(release, build, sources):
    spikefit, memplan = build / "tools/spikefit/spikefit", build / "tools/memplan/memplan"
    return {
        *flags(spikefit, memplan),
        *plans(memplan, release / "models"),
        *run_files(spikefit, release / "models/fashion.json"),
        *programs(release, build),
        *declarations(release, sources / "src", build),
        *python_names(sources / "tools/convert/spikefit_convert"),
    }


def main():
    release, build, *sources = (Path(argument).resolve() for argument in sys.argv[1:])
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        found = survey(release, build, *sources or [ROOT])
    if sources:
        (release / "facts.txt").write_text("".join(f"{fact}\n" for fact in sorted(found)))
        return
    facts = (release / "facts.txt").read_text().splitlines()
    if os.environ.get("SFIT_SANITIZE"):  # these are jemalloc's, and a sanitizer takes its place
        facts = [fact for fact in facts if not re.search(r"\.heap_\w+: float$", fact)]
    broken = [fact for fact in facts if fact not in found]
    if broken or not facts:
        sys.exit("\n  ".join([f"No longer as in release {release.name}:", *broken]))
    print(f"{len(facts)} facts of release {release.name} hold")


if __name__ == "__main__":
    main()
