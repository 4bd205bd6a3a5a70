"""A stand-in for NVML's library, under the real pynvml. It can answer and nothing else."""

import json

_SITE = """
import ctypes, json, pynvml

def cards():
    with open({state!r}) as file:
        return json.load(file)

def find(handle):
    number = ctypes.cast(handle, ctypes.c_void_p).value - 1
    card = cards()[number % 100]
    return card["slices"][number // 100 - 1] if number >= 100 else card

def put_handle(out, number):
    ctypes.cast(out, ctypes.POINTER(ctypes.c_void_p))[0] = number + 1

class Library:
    def nvmlInitWithFlags(self, flags): return 0
    def nvmlShutdown(self): return 0
    def nvmlDeviceGetCount_v2(self, out): out._obj.value = len(cards()); return 0
    def nvmlDeviceGetHandleByIndex_v2(self, index, out): put_handle(out, index.value); return 0
    def nvmlDeviceGetUUID(self, handle, out, size):
        out.value = find(handle)["uuid"].encode()
        return 0
    def nvmlDeviceGetName(self, handle, out, size): out.value = b"Simulated"; return 0
    def nvmlDeviceGetMaxMigDeviceCount(self, handle, out): out._obj.value = 7; return 0
    def nvmlDeviceGetComputeMode(self, handle, out):
        out._obj.value = pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS * ("exclusive" in find(handle))
        return 0
    def nvmlDeviceGetMigMode(self, handle, now, pending):
        now._obj.value = 1
        return 0 if "slices" in find(handle) else pynvml.NVML_ERROR_NOT_SUPPORTED
    def nvmlDeviceGetMigDeviceHandleByIndex(self, handle, index, out):
        if index.value >= len(find(handle)["slices"]):
            return pynvml.NVML_ERROR_NOT_FOUND
        put_handle(out, 100 * (index.value + 1) + ctypes.cast(handle, ctypes.c_void_p).value - 1)
        return 0
    def nvmlDeviceGetMemoryInfo(self, handle, out):
        if "gib" not in (card := find(handle)) or "slices" in card:
            return pynvml.NVML_ERROR_NO_PERMISSION
        out._obj.total = card["gib"] << 30
        out._obj.free = (card["gib"] - card.get("used_gib", 0)) << 30
        return 0

pynvml.nvmlLib = Library()
"""


class SimulatedGpus:
    def __init__(self, folder):
        self._state = folder / "gpus.json"
        (folder / "sitecustomize.py").write_text(_SITE.format(state=str(self._state)))
        self.variables = {"PYTHONPATH": str(folder)}

    def set(self, *cards):
        draft = self._state.with_suffix(".new")
        draft.write_text(json.dumps(cards))
        draft.replace(self._state)
