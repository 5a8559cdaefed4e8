"""Builds the extension offline, then tests and times the kernels on a GPU.

Each step is a separate process with a deadline, so one that fails or hangs does not stop the
others. This module imports neither torch nor the package, which is not yet built when it starts.
"""

import argparse
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from bench.gpu.report import StepResult, format_markdown

ROOT = Path(__file__).parents[2]
_MAX_OUTPUT_CHARACTERS = 20_000  # of a failed step, in the report
_SMOKE_TIMEOUT_FACTOR = 10  # a loaded CPU must not fail the smoke test
_MAX_TEST_WORKERS = 12

_QUICK_DEFAULTS = {
    "only": ["build", "machine", "parity", "precompile", "benchmarks"],
    "workloads": [
        "compact_*",
        "tiny_*16",
        "conv_stack_*",
        "conv_layer_*",
        "upscale_*",
        "ttdsr_float16",
        "ttdsr_mixed*",
    ],
    "tests": ["tests/gpu/test_models.py", "tests/upscaling/test_device.py"],
    "skip_torch_compile": True,
}

_DESCRIBE_MACHINE_SOURCE = """\
import sys, torch, triton
from tchebisr.ops.backends import cuda
print("Python", sys.version, "torch", torch.__version__, "Triton", triton.__version__)
print("CUDA C++ cascade built:", cuda.is_built())
print("no GPU" if triton.knobs.runtime.interpret else torch.cuda.get_device_properties(0))
"""


class Step(NamedTuple):
    name: str
    command: Sequence[str]
    deadline: float  # seconds from the start of the run, so a step gets the time that others left
    environment: Mapping[str, str] = {}
    warning: str = ""  # replaces "passed" if the step could not do its whole job


def _make_sanitizer_step(tool: str, deadline: float, *workload_prefixes: str) -> Step:
    command = [sys.executable, "-m", "bench.gpu.once", *workload_prefixes]
    # The caching allocator splits large blocks, so an overrun would stay within one allocation.
    environment = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    sanitizer = shutil.which("compute-sanitizer")
    sanitizer = sanitizer or shutil.which("/usr/local/cuda/bin/compute-sanitizer")
    if sanitizer is None:
        warning = "ran without compute-sanitizer: not found"
        return Step(tool, command, deadline, environment, warning)
    command = [sanitizer, "--tool", tool, "--error-exitcode", "1", *command]
    return Step(tool, command, deadline, environment)


def find_parity_tests() -> list[str]:
    """Return the op and kernel tests, and every other file that has a test marked `device`."""
    directories = [ROOT / "tests/ops", ROOT / "tests/gpu"]
    files = [
        path
        for path in sorted(ROOT.glob("tests/**/test_*.py"))
        if not any(map(path.is_relative_to, directories)) and "mark.device" in path.read_text()
    ]
    return [str(path.relative_to(ROOT)) for path in (*directories, *files)]


def plan_steps(*, smoke_test: bool, test_paths: Sequence[str] = ()) -> list[Step]:
    python = [sys.executable, "-m"]
    pytest = [*python, "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    markers = "triton and smoke" if smoke_test else "(triton and not compilation) or device"
    parity = [*pytest, "-p", "bench.gpu.optional_libraries", "-rfEs", "-m", markers]
    parity += test_paths or find_parity_tests()
    if not smoke_test and importlib.util.find_spec("xdist"):
        # Compilation on the host takes most of the time. The large tests share one worker.
        parity += ["-n", str(min(os.cpu_count() or 1, _MAX_TEST_WORKERS)), "--dist", "loadgroup"]
    benchmarks = [*pytest, "--confcutdir=bench/gpu", "bench/gpu/test_speed.py"]
    scenarios = [*python, "bench.gpu.scenarios"]
    one_thread = {"OMP_NUM_THREADS": "1"}
    return [
        Step("build", [sys.executable, "setup.py", "build_ext", "--inplace"], deadline=120),
        Step("machine", [sys.executable, "-c", _DESCRIBE_MACHINE_SOURCE], deadline=150),
        Step("parity", parity, deadline=330, environment=one_thread),
        Step("precompile", [*python, "bench.gpu.precompile"], deadline=370, environment=one_thread),
        Step("benchmarks", benchmarks, deadline=600),
        Step("tasks", [*scenarios, "first_call", "directory"], deadline=660),
        Step("training", [*scenarios, "training"], deadline=780),
        _make_sanitizer_step("memcheck", 870),
        _make_sanitizer_step("racecheck", 910, "serf"),
        Step("sweep", [*python, "bench.gpu.sweep"], deadline=1080),
    ]


def run_step(step: Step, timeout: float, environment: Mapping[str, str]) -> StepResult:
    start = time.monotonic()
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        try:
            process = subprocess.Popen(
                step.command,
                cwd=ROOT,
                env={**environment, **step.environment},
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        except OSError as error:
            return StepResult(step.name, "could not start", 0, str(error))
        try:
            exit_code = process.wait(max(timeout, 0))
            status = f"failed with exit code {exit_code}" if exit_code else step.warning or "passed"
        except subprocess.TimeoutExpired:
            status = "timed out"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        log.seek(0)
        output = log.read()[-_MAX_OUTPUT_CHARACTERS:]
    return StepResult(step.name, status, time.monotonic() - start, output)


def run_steps(steps: Sequence[Step], output_path: Path, *, smoke_test: bool) -> bool:
    """Run every step, and rewrite the report after each. Return whether all passed."""
    heading = "Smoke test on the CPU: these times are meaningless" if smoke_test else "GPU check"
    output_path.parent.mkdir(parents=True, exist_ok=True)
    results = []
    all_passed = True
    start = time.monotonic()
    with tempfile.NamedTemporaryFile(suffix=".jsonl") as records_file:
        environment = os.environ | {
            "TCHEBISR_GPU_RECORDS": records_file.name,
            "TRITON_INTERPRET": str(int(smoke_test)),
        }
        if smoke_test:
            environment |= {
                "CUDA_VISIBLE_DEVICES": "",
                "TCHEBISR_BACKEND": "triton",
                "TORCH_COMPILE_DISABLE": "1",  # building the baselines' C++ would take a minute
            }
        for step in steps:
            deadline = start + step.deadline * (_SMOKE_TIMEOUT_FACTOR if smoke_test else 1)
            result = run_step(step, deadline - time.monotonic(), environment)
            results.append(result)
            all_passed &= result.status == "passed" or (
                smoke_test and result.status == step.warning
            )
            print(f"{step.name}: {result.status} ({result.seconds:.0f} s)", flush=True)
            records = list(map(json.loads, Path(records_file.name).read_text().splitlines()))
            output_path.write_text(format_markdown(heading, results, records))
    print(f"results are in {output_path}")
    return all_passed


def main() -> int:
    step_names = [step.name for step in plan_steps(smoke_test=False)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--smoke-test", action="store_true", help="run every step on the CPU, with tiny inputs"
    )
    parser.add_argument("--only", nargs="+", choices=step_names, default=step_names)
    parser.add_argument(
        "--workloads",
        nargs="+",
        default=["*"],
        metavar="PATTERN",
        help="the workloads to time, sanitize and sweep, such as 'compact_*'",
    )
    parser.add_argument(
        "--tests", nargs="+", default=[], metavar="PATH", help="the tests of the parity step"
    )
    parser.add_argument(
        "--skip-torch-compile", action="store_true", help="skip the baselines that use it"
    )
    parser.add_argument(
        "--quick",
        action="store_true",
        help="change the defaults to test and time only the models and upscale",
    )
    parser.add_argument("--output", type=Path, default=ROOT / "out/gpu-check.md")
    if parser.parse_args().quick:
        parser.set_defaults(**_QUICK_DEFAULTS)
    options = parser.parse_args()
    os.environ["TCHEBISR_GPU_WORKLOADS"] = " ".join(options.workloads)
    os.environ["TCHEBISR_GPU_SKIP_TORCH_COMPILE"] = str(int(options.skip_torch_compile))
    steps = plan_steps(smoke_test=options.smoke_test, test_paths=options.tests)
    steps = [step for step in steps if step.name in options.only]
    return 0 if run_steps(steps, options.output, smoke_test=options.smoke_test) else 1


if __name__ == "__main__":
    sys.exit(main())
