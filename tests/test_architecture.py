"""The layers of docs/architecture.md."""

import ast
import importlib.util
import re
from functools import cache

from fixtures import REPOSITORY_ROOT

LAYERS = (
    "__init__ nodes cli api core.pipelines core.search core.pipelines.configs core.model_loader core.visualization "
    "core.reporting core.results core.budget core.editing core.backends counters core.tokens core.sampler_config "
    "core.prompts demo core.lama core.image_io core.weights core.torchscript core.downloads core.file_io core.device "
    "core.validation core.errors"
).split()
COMFYUI_MODULES = re.compile(r"(comfy|comfy_\w+|latent_preview|folder_paths|server|nodes)(\.|$)")
SOURCE_PATHS = [
    path
    for path in [*REPOSITORY_ROOT.glob("*.py"), *REPOSITORY_ROOT.glob("[!.]*/**/*.py")]
    if path.relative_to(REPOSITORY_ROOT).parts[0] not in ("tests", "scripts", "build")
]


def get_module_name(path):
    return ".".join(path.relative_to(REPOSITORY_ROOT).with_suffix("").parts)


def get_package_name(path):
    return ".".join(["count_token", *path.relative_to(REPOSITORY_ROOT).parent.parts])


def get_layer_index(module_name):
    return LAYERS.index(max((layer for layer in LAYERS if f"{module_name}.".startswith(f"{layer}.")), key=len))


@cache
def list_imports(path):
    return list(walk_imports(path))


def walk_imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level or not node.module.startswith("count_token"), f"{path} needs a relative import"
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), get_package_name(path))
            yield from (f"{module}.{alias.name}" for alias in node.names)


def test_modules_import_only_lower_layers():
    imports = [
        (get_module_name(path), name.removeprefix("count_token."))
        for path in SOURCE_PATHS
        for name in list_imports(path)
        if name.startswith("count_token.")
    ]
    assert len(imports) > 100
    assert [pair for pair in imports if get_layer_index(pair[1]) < get_layer_index(pair[0])] == []


def test_comfyui_imports_stay_in_adapters():
    importers = {get_module_name(path) for path in SOURCE_PATHS if any(map(COMFYUI_MODULES.match, list_imports(path)))}
    assert importers
    assert [name for name in importers if not name.startswith(("nodes.", "core.backends.comfy."))] == []


def test_pyproject_lists_every_package():
    listed_packages = re.findall(
        r'^    "(count_token[\w.]*)",$', (REPOSITORY_ROOT / "pyproject.toml").read_text(), re.M
    )
    assert set(listed_packages) == set(map(get_package_name, SOURCE_PATHS))


def test_every_workflow_has_thumbnail():
    workflows = {path.stem for path in REPOSITORY_ROOT.glob("workflows/*.json")}
    assert workflows
    assert workflows == {path.stem for path in REPOSITORY_ROOT.glob("workflows/*.jpg")}
