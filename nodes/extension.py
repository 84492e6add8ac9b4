"""Registers the nodes, their directories and the prompt handler with ComfyUI."""

from comfy_api.latest import ComfyExtension, io
from server import PromptServer

from .arrange_count import ArrangeCount
from .count_editor import CountEditor
from .count_layout import CountLayout
from .count_prompt import CountPromptNode
from .count_sampler import CountSampler, CountSamplerAdvanced
from .counters import CLIPCountPotential, CountByExample, HostCounter, YOLODynamicScale
from .counting import CountObjects
from .fix_count import FixCount
from .metadata import remove_submitted_entries
from .model_paths import register_directories
from .sampler_call import CountSamplerResume, CountTextVariant
from .sources import CountList, CountPattern, CountTokenInject, LoadCountDemo
from .token_search import CountLoss, IterativeOptimizeLoop, MetaDomainTrainer
from .token_storage import LoadCountToken, SaveCountToken

NODE_CLASSES: list[type[io.ComfyNode]] = [
    CountTokenInject,
    CountSampler,
    CountSamplerAdvanced,
    CLIPCountPotential,
    YOLODynamicScale,
    CountLoss,
    IterativeOptimizeLoop,
    MetaDomainTrainer,
    SaveCountToken,
    LoadCountToken,
    CountObjects,
    FixCount,
    ArrangeCount,
    CountByExample,
    HostCounter,
    CountList,
    CountPattern,
    LoadCountDemo,
    CountPromptNode,
    CountLayout,
    CountEditor,
    CountTextVariant,
    CountSamplerResume,
]


class CountTokenExtension(ComfyExtension):
    async def on_load(self) -> None:
        register_directories()
        if hasattr(PromptServer, "instance"):  # a script can load the nodes without a server
            PromptServer.instance.add_on_prompt_handler(remove_submitted_entries)

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return NODE_CLASSES
