"""`make fuzz`: runs atheris on each target, with the packet code under AddressSanitizer and UBSan.

The embedded device's targets are in C, and run under libFuzzer itself.
A finding is saved in tests/fuzz/findings/, where the ordinary tests replay it from then on.
"""

import argparse
import importlib.util
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import atheris

BUILD = Path("build/fuzz")
SANITIZED = BUILD / "_packet.so"
FINDINGS = Path("tests/fuzz/findings")
SOFT_TARGETS = {
    file.stem.removeprefix("fuzz_"): file for file in Path("tests/lab/soft").glob("*/fuzz_*.c")
}


def compile_sanitized():
    BUILD.mkdir(parents=True, exist_ok=True)
    flags = "-fsanitize=address,undefined,fuzzer-no-link -fsanitize-trap=undefined -g -O1"
    includes = "-Inative", f"-I{sysconfig.get_path('include')}"
    sources = sorted(Path("native/packet").glob("*.c"))
    link = "-shared", "-fPIC", "-fno-sanitize-link-runtime", "-o", SANITIZED
    subprocess.run(["clang", *flags.split(), *includes, *sources, *link], check=True)


def fuzzer_options(name, seconds):
    limits = f"-max_total_time={seconds}", "-timeout=60", "-max_len=8192", "-verbosity=0"
    return *limits, f"-artifact_prefix={FINDINGS}/{name}-", "-print_final_stats=1"


def fuzz(name, seconds):
    """Runs in a process that has the sanitizer's runtime preloaded."""
    spec = importlib.util.spec_from_file_location("ibpy.ipoib._packet", SANITIZED)
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])
    parsers = [f"ibpy.{p}" for p in ("bench", "cm", "ipoib", "mad", "sa", "transfer", "verbs")]
    with atheris.instrument_imports(include=parsers, enable_loader_override=False):
        from tests.fuzz.targets import TARGETS

    function, seeds = TARGETS[name]
    corpus = BUILD / name
    for folder in corpus, FINDINGS:
        folder.mkdir(exist_ok=True)
    for number, seed in enumerate(seeds):
        (corpus / f"seed-{number}").write_bytes(seed)
    arguments = [name, str(corpus), *fuzzer_options(name, seconds)]
    atheris.Setup(arguments, atheris.instrument_func(function))
    atheris.Fuzz()


def fuzz_soft(name, seconds):
    """fuzz_NAME.c defines fuzz_NAME. It gets a fabric of its own. Returns the exit status."""
    from ibpy.lab.soft import SoftFabric

    program, corpus = BUILD / f"fuzz_{name}", BUILD / name
    corpus.mkdir(exist_ok=True)
    flags = "-std=gnu11 -fsanitize=address,undefined,fuzzer -fno-sanitize-recover=all -g -O1"
    sources = SOFT_TARGETS[name], *Path("native/soft").glob("**/*.c")
    entry = f"-Dfuzz_{name}=LLVMFuzzerTestOneInput"
    subprocess.run(["clang", *flags.split(), entry, *sources, "-o", program], check=True)
    with SoftFabric.create() as fabric, fabric.activated():
        return subprocess.call([program, corpus, *fuzzer_options(name, seconds)])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=600, help="for each target")
    parser.add_argument("--preloaded", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("targets", nargs="*", help="by default, all")
    options = parser.parse_args()
    if options.preloaded:
        fuzz(*options.targets, options.seconds)

    from tests.fuzz.targets import TARGETS

    names = [*TARGETS, *SOFT_TARGETS]
    if unknown := set(options.targets) - set(names):
        parser.error(f"{min(unknown)} is not one of {', '.join(names)}")
    compile_sanitized()
    environment = os.environ | {
        "LD_PRELOAD": str(Path(atheris.path(), "asan_with_fuzzer.so")),
        "ASAN_OPTIONS": "detect_leaks=0",  # Python itself leaks at exit
        "PYTHONMALLOC": "malloc",  # so that each input has guards around it
    }
    command = sys.executable, "-m", "tests.fuzz", "--preloaded", f"--seconds={options.seconds}"
    failed = []
    for name in options.targets or names:
        print(f"=== {name}", flush=True)
        if name in SOFT_TARGETS:
            status = fuzz_soft(name, options.seconds)
        else:
            status = subprocess.call([*command, name], env=environment)
        if status:
            failed.append(name)
    sys.exit(f"findings in {', '.join(failed)}: see {FINDINGS}" if failed else 0)


main()
