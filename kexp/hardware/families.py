"""Cards by family: those on which the same prebuilt engine runs."""

import re

BY_PCI_ID = {
    "20b0:10de": "A100 40GB",
    "20b2:10de": "A100",
    "2237:10de": "A10G",
    "2321:10de": "H100 NVL",
    "2330:10de": "H100",
    "2331:10de": "H100 PCIe",
    "2335:10de": "H200",
    "233b:10de": "H200 NVL",
    "26b5:10de": "L40S",  # the L40, which NIM's manifests give this name
    "26b9:10de": "L40S",
    "2901:10de": "B200",
}


def family(pci_id: str) -> str:
    """An id that is not listed is a family of its own."""
    pci_id = pci_id.strip().lower()
    return BY_PCI_ID.get(pci_id, pci_id)


def goes_by(tag: str, name: str, pci_id: str) -> bool:
    """Whether a card is what a tag such as `H100`, `h100_nvl` or `MI300X` names."""
    if pci_id in BY_PCI_ID and _words(tag) in map(_words, BY_PCI_ID.values()):
        return _words(tag) == _words(BY_PCI_ID[pci_id])
    return _words(tag) <= _words(name)


def _words(text: str) -> set[str]:
    return set(re.findall(r"[a-z0-9]+", text.lower()))
