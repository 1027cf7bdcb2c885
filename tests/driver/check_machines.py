"""Machines as users have them. The loader's cache is inhibited, or it would find this machine's toolkit."""

import os
import re
import subprocess
import sysconfig
from pathlib import Path

import numpy as np
import pytest

BUILD = Path(os.environ["MATMUX"]).parent
DRIVER, OLD_NVRTC = (BUILD / "tests" / "driver" / name for name in ("mock_driver", "mock_nvrtc"))
WHEELS = Path(sysconfig.get_path("purelib")) / "nvidia"
NVRTC_12, NVRTC_13 = WHEELS / "cuda_nvrtc", WHEELS / "cu13"
R535, R550, R570, R580 = 12020, 12040, 12080, 13000


def on_a_machine(command, *libraries, **settings):
    program, *arguments = command.split()
    loader = re.search(r"/\S*/ld-linux\S*", subprocess.check_output(["ldd", BUILD / program], text=True))[0]
    environment = {"LD_LIBRARY_PATH": ":".join(map(str, libraries))} | {
        k: str(v) for k, v in settings.items()
    }
    command = [loader, "--inhibit-cache", BUILD / program, *arguments]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    return done.returncode, done.stdout + done.stderr


def compiler(*libraries, **settings):
    status, report = on_a_machine("matmux info --device cuda", DRIVER, *libraries, **settings)
    assert status == 0, report
    return re.search(r"compiler  NVRTC (.*)", report)[1]


def version_in(wheel):
    return next(wheel.glob("lib/libnvrtc-builtins.so.*.*")).name.split(".so.")[1]


@pytest.fixture
def product(matmux):
    """A command that compiles, loads and launches a kernel."""
    np.save("a.npy", np.ones((64, 64), "f4"))
    return "matmux run a.npy a.npy --dtype e4m3 -o c.npy"


@pytest.mark.parametrize(("wheel", "driver"), [(NVRTC_13, R580), (NVRTC_12, R580), (NVRTC_12, R535)])
def test_nvrtc_from_a_wheel_alone(product, wheel, driver):
    settings = {"CUDA_HOME": wheel, "MOCK_DRIVER_VERSION": driver}
    assert compiler(**settings) == version_in(wheel)
    status, report = on_a_machine(product, DRIVER, **settings)
    assert status == 0, report
    assert "on Mock GPU by sm90" in report


def test_nvrtc_13_finds_its_builtins_with_no_driver(tmp_path):
    status, report = on_a_machine(f"matmux precompile --target a100 --dir {tmp_path}", CUDA_HOME=NVRTC_13)
    assert status == 0, report
    assert list(tmp_path.iterdir())


@pytest.mark.parametrize("driver", [R535, R550, R570])
def test_an_older_driver_passes_over_nvrtc_13(driver):
    assert compiler(NVRTC_13 / "lib", CUDA_HOME=NVRTC_13, MOCK_DRIVER_VERSION=driver) == version_in(NVRTC_12)


def test_an_old_nvrtc_on_the_loaders_path_is_passed_over():
    assert compiler(OLD_NVRTC, CUDA_HOME=NVRTC_13, MOCK_DRIVER_VERSION=R580) == version_in(NVRTC_13)
    assert compiler(OLD_NVRTC, CUDA_HOME=NVRTC_12, MOCK_DRIVER_VERSION=R535) == version_in(NVRTC_12)


def test_the_least_nvrtc_depends_on_the_card():
    settings = {"CUDA_HOME": NVRTC_12, "MOCK_DRIVER_VERSION": R570, "MOCK_NVRTC_MINOR": 6}
    assert compiler(OLD_NVRTC, MOCK_ARCHITECTURE=90, **settings) == "12.6"
    assert compiler(OLD_NVRTC, MOCK_ARCHITECTURE=120, **settings) == version_in(NVRTC_12)


def test_where_no_nvrtc_fits_the_error_says_what_to_install():
    status, report = on_a_machine("matmux info --device cuda", DRIVER, OLD_NVRTC, MOCK_ARCHITECTURE=110)
    assert status == 1
    for part in ("nvidia-cuda-nvrtc-cu12", "older than R580", "12.4 is too old", "does not know sm_110"):
        assert part in report


@pytest.mark.parametrize(
    ("settings", "status"),
    [
        ({"MOCK_GPUS": 0}, 77),
        ({"MOCK_ARCHITECTURE": 75}, 77),
        ({"MOCK_GPUS": 0, "MATMUX_REQUIRE_GPU": 1}, 1),
        ({"MOCK_ARCHITECTURE": 100}, 1),  # it gets its known answers wrong, since the mock runs no kernel
    ],
)
def test_only_an_absent_gpu_skips_a_test(settings, status):
    settings = {"MOCK_DRIVER_VERSION": R580, "MATMUX_CACHE_DIR": os.environ["MATMUX_CACHE_DIR"]} | settings
    _, report = on_a_machine("matmux_tests --gtest_filter=On/Correctness.*Empty*/cuda", DRIVER, **settings)
    assert ("[  SKIPPED ]" in report, "[  FAILED  ]" in report) == (status == 77, status == 1), report

    variables = [f"{name}={value}" for name, value in {"LD_LIBRARY_PATH": DRIVER, **settings}.items()]
    script = Path(__file__).parents[1] / "with_nvidia_gpu"
    command = ["env", "-u", "MATMUX_REQUIRE_GPU", *variables, script, BUILD / "matmux", "true"]
    assert subprocess.run(command).returncode == status
