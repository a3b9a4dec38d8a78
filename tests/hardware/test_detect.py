from types import SimpleNamespace

import pynvml
import pytest

from kexp.config.groups import ConfigGroups
from kexp.core.errors import NotApplicableError
from kexp.core.experiment import Hardware
from kexp.hardware import amd, detect
from kexp.hardware.choose import choose
from kexp.hardware.detect import visible_gpus

NAMES = ["NVIDIA H100 80GB HBM3", "NVIDIA H100 PCIe", "NVIDIA RTX 4090"]
ROCM_TORCH = """
from types import SimpleNamespace as Stub
version, card = Stub(hip="7.0"), Stub(multi_processor_count=304, name="AMD Instinct MI300X", major=9, minor=4)
cuda = Stub(device_count=lambda: 2, get_device_properties=lambda _: card, mem_get_info=lambda _: (7, 8))
"""
CATALOGUE = {hardware.name: hardware for hardware in ConfigGroups().hardware()}


@pytest.fixture(autouse=True)
def three_cards(monkeypatch):
    answers = {
        "Init": lambda: None,
        "Shutdown": lambda: None,
        "DeviceGetCount": lambda: 3,
        "DeviceGetHandleByIndex": lambda index: index,
        "DeviceGetName": NAMES.__getitem__,
        "DeviceGetUUID": lambda index: f"GPU-{'abc'[index]}123",
        "DeviceGetCudaComputeCapability": lambda index: (8, 9) if index == 2 else (9, 0),
        "DeviceGetPciInfo": lambda index: SimpleNamespace(pciDeviceId=0x233010DE + (index << 16)),
        "DeviceGetMaxClockInfo": lambda *_: 1980,
        "DeviceGetNumGpuCores": lambda _: 16896,
        "DeviceGetMemoryInfo": lambda _: SimpleNamespace(total=80 * 2**30, free=79 * 2**30),
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", answer)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def test_a_card_that_conf_lacks_gets_its_sms_from_the_driver():
    assert choose(CATALOGUE["auto"], visible_gpus(), []).sms == 132


def chosen(name):
    return choose(CATALOGUE[name], visible_gpus(), list(CATALOGUE.values()))


@pytest.mark.parametrize(
    ("listing", "indices"), [("2, 0", [2, 0]), ("GPU-b", [1]), ("0,7,1", [0]), ("", []), ("-1", []), ("GPU-", [])]
)
def test_honours_cuda_visible_devices(listing, indices, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", listing)
    assert [gpu.index for gpu in visible_gpus()] == indices


def test_no_driver_is_no_gpu(monkeypatch):
    def absent():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    monkeypatch.setattr(pynvml, "nvmlInit", absent)
    assert visible_gpus() == []


def test_a_card_that_cannot_be_read_does_not_hide_the_others(monkeypatch):
    def handle(index):
        if index == 1:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)
        return index

    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByIndex", handle)
    assert [gpu.name for gpu in visible_gpus()] == [NAMES[0], NAMES[2]]


def test_amd_cards_are_found_through_torch(monkeypatch, tmp_path):
    (tmp_path / "torch.py").write_text(ROCM_TORCH)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCount", lambda: 0)
    monkeypatch.setattr(amd, "DRIVER", tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(detect, "amd_cards", amd.amd_cards.__wrapped__)
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "5,3")
    assert [(gpu.uuid, gpu.capability, gpu.free_bytes) for gpu in visible_gpus()] == [("5", 94, 7), ("3", 94, 7)]
    assert (chosen("auto").name, chosen("auto").vendor, chosen("auto").uuid) == ("mi300x", "amd", "5")


def test_auto_takes_the_figures_of_a_known_card():
    assert visible_gpus()[0].pci_id == "2330:10de"
    assert (chosen("auto").name, chosen("auto").uuid, chosen("auto").tflops) == ("h100", "GPU-a123", 989)


def test_an_unknown_card_has_limits_but_no_ceiling(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2")
    assert chosen("auto") == Hardware(
        "auto", NAMES[2], "2332:10de", "nvidia", 89, 101376, sms=132, memory_gb=80, uuid="GPU-c123"
    )


def test_another_card_is_never_timed_under_a_name(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    with pytest.raises(NotApplicableError, match="this machine has NVIDIA H100 PCIe"):
        chosen("h100")
