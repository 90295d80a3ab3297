"""fp8kit info."""

from __future__ import annotations

import importlib
import importlib.util
import platform
from importlib import metadata
from typing import Any

import torch

import fp8kit
from fp8kit.cli.options import JsonFlag
from fp8kit.cli.output import print_json, report_console, table
from fp8kit.devices import architecture_of, fp8_dtype
from fp8kit.formats import dtype_name
from fp8kit.plans.selection import backends_for, current_preference


def info(as_json: JsonFlag = False) -> None:
    """Show devices, their formats and backends, and versions."""
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    devices = [describe_device(device) for device in (*gpus, torch.device("cpu"))]
    forced, installed = current_preference().backend, versions()
    if as_json:
        print_json({"devices": devices, "forced_backend": forced, "versions": installed})
        return

    rows = table(
        "device", "name", "architecture", "formats", "FP8 units", "backends, preferred first"
    )
    for each in devices:
        rows.add_row(
            each["device"],
            each["name"],
            each["architecture"],
            ", ".join(each["formats"]),
            "yes" if each["fp8_units"] else "no",
            ", ".join(each["backends"]),
        )
    console = report_console()
    console.print(rows)
    console.print("Every device takes all four formats; the table shows its own.")
    if forced:
        console.print(f"FP8KIT_BACKEND sends every call to {forced}.")
    if gpus and installed["triton"] is None:
        console.print("Triton is missing, so only the reference backend can run.")
    console.print(describe_versions())


def describe_versions() -> str:
    return ", ".join(f"{name} {version}" for name, version in versions().items() if version)


def describe_device(device: torch.device) -> dict[str, Any]:
    architecture = architecture_of(device)
    return {
        "device": str(device),
        "name": torch.cuda.get_device_name(device)
        if architecture.gpu
        else f"{platform.machine()} CPU",
        "architecture": architecture.name,
        "formats": [dtype_name(fp8_dtype(device, kind)) for kind in ("e4m3", "e5m2")],
        "fp8_units": architecture.fp8_units,
        "backends": backends_for(architecture),
    }


def versions() -> dict[str, str | None]:
    found = {
        "fp8kit": fp8kit.__version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "rocm": torch.version.hip,
        # Asked of the module, because ROCm's distribution of Triton has another name.
        "triton": importlib.import_module("triton").__version__
        if importlib.util.find_spec("triton")
        else None,
    }
    for package in ("transformers", "diffusers", "onnx", "matplotlib"):
        try:
            found[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            found[package] = None
    return found
