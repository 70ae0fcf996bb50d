"""The linker keeps one copy of an inline function. A copy with wide instructions would crash older CPUs."""

import subprocess

import pytest


@pytest.mark.parametrize("isa", ["avx2", "avx512", "avx512_vnni", "avx512_bf16", "amx"])
def test_wide_kernels_define_no_shared_function(bin_dir, isa):
    objects = list(bin_dir.parent.glob(f"src/backend/cpu/CMakeFiles/lanner_cpu_kernels_{isa}.dir/**/*.o"))
    if not objects:
        pytest.skip(f"no {isa} object files beside these programs")
    listing = subprocess.check_output(["nm", "--demangle", "--defined-only", *objects], text=True)
    functions = [line for line in listing.splitlines() if line.split()[1:2] in (["T"], ["W"])]
    assert functions
    assert [line for line in functions if f"lanner::cpu::{isa}::" not in line] == []
