"""A GPU for ComfyUI's real memory management on a CPU. Only the free memory and comfy_aimdo's library are simulated."""

import weakref

import torch

SIMULATED_GPU = torch.device("cpu", 0)  # ComfyUI takes it for another device than "cpu"
GIB = 2**30
VBAR_SIZE_FACTOR = 10  # ModelPatcherDynamic reserves this multiple of the model's size


class SimulatedGpu:
    """Patches ComfyUI to see a GPU with `memory_gib` of memory."""

    def __init__(self, monkeypatch, memory_gib, vram_state="NORMAL_VRAM", use_smart_memory=True):
        from comfy import model_management

        self.monkeypatch = monkeypatch
        self.total_bytes = memory_gib * GIB
        self.models = weakref.WeakSet()  # every torch module that was ever loaded
        self.vbars = []  # weak references, from the lowest priority to the highest
        load_model = model_management.LoadedModel.model_load

        def track_model(entry, *args, **kwargs):
            self.models.add(entry.model.model)
            return load_model(entry, *args, **kwargs)

        for name in ("get_torch_device", "text_encoder_device", "vae_device"):
            monkeypatch.setattr(model_management, name, lambda: SIMULATED_GPU)
        monkeypatch.setattr(model_management, "is_device_cpu", lambda device: device != SIMULATED_GPU)
        monkeypatch.setattr(model_management, "get_free_memory", self.get_free_memory)
        monkeypatch.setattr(model_management, "vram_state", model_management.VRAMState[vram_state])
        monkeypatch.setattr(model_management, "DISABLE_SMART_MEMORY", not use_smart_memory)
        monkeypatch.setattr(model_management.LoadedModel, "model_load", track_model)

    @property
    def static_bytes(self):
        """The weights that dynamic VRAM cannot evict."""
        return sum(model.model_loaded_weight_memory for model in self.models)

    def get_free_memory(self, device=None, torch_free_too=False):
        """Return the free bytes, after evicting the pages that static weights displace, as comfy_aimdo does."""
        free_bytes = self.total_bytes - self.static_bytes
        for vbar in filter(None, [reference() for reference in reversed(self.vbars)]):
            vbar.resident_bytes = min(vbar.resident_bytes, max(0, free_bytes))
            free_bytes -= vbar.resident_bytes
        return (free_bytes, 0) if torch_free_too else free_bytes

    def enable_dynamic_vram(self):
        import comfy_aimdo.host_buffer
        import comfy_aimdo.model_vbar
        from comfy import memory_management

        self.monkeypatch.setattr(memory_management, "aimdo_enabled", True)
        self.monkeypatch.setattr(comfy_aimdo.host_buffer, "HostBuffer", _EmptyHostBuffer)
        self.monkeypatch.setattr(comfy_aimdo.model_vbar, "ModelVBAR", lambda size, *_, **__: _SimulatedVbar(self, size))


class _EmptyHostBuffer:
    def __init__(self, *_):
        self.size = 0


class _SimulatedVbar:
    """The address range of one dynamic model. When prioritized, it takes all the memory that running would fault in."""

    def __init__(self, gpu, size):
        self.gpu = gpu
        self.weight_bytes = size / VBAR_SIZE_FACTOR
        self.resident_bytes = 0

    def prioritize(self):
        self.gpu.vbars = [*(reference for reference in self.gpu.vbars if reference() is not self), weakref.ref(self)]
        self.resident_bytes = self.weight_bytes

    def alloc(self, byte_count):
        return self, 0, byte_count

    def loaded_size(self):
        self.gpu.get_free_memory()
        return self.resident_bytes

    def free_memory(self, byte_count):
        freed_bytes = min(self.loaded_size(), byte_count)
        self.resident_bytes -= freed_bytes
        return freed_bytes


def to_dynamic_patcher(patcher, size_gib=0):
    """Return a ModelPatcherDynamic of the same model, which reports `size_gib`, or its true size for 0."""
    from comfy.model_patcher import ModelPatcherDynamic

    return ModelPatcherDynamic(patcher.model, patcher.load_device, patcher.offload_device, size=size_gib * GIB)
