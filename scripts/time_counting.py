"""Times the default counter through the node, the command and the API: `python -m scripts.time_counting`."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from count_token import count_objects

from .time_nodes import ComfyServer, create_image_nodes, create_node, find_comfyui_directory, time_graph

CASES = [(2, 512), (2, 4096), (100, 512), (100, 4096)]  # objects, pixels


def time_interfaces(server: ComfyServer, count: int, size: int) -> None:
    graph = create_image_nodes(server, count, size, batch_size=1)
    graph["count"] = create_node("CountObjects", images=["batch", 0], noun="apples")
    time_graph(server, f"{count} objects at {size} px", graph)
    path = server.base_directory / "input" / graph["load"]["inputs"]["image"]
    start_time = time.perf_counter()
    counts = count_objects(path, "apples")
    print(f"    API {time.perf_counter() - start_time:.1f}: {counts}")
    start_time = time.perf_counter()
    subprocess.run(
        [sys.executable, "-m", "count_token.cli", "count", path, "--noun", "apples"], check=True, capture_output=True
    )
    print(f"    command {time.perf_counter() - start_time:.1f}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory, ComfyServer(find_comfyui_directory(), Path(directory)) as server:
        for case in [(3, 256), *CASES]:  # the first loads the models
            time_interfaces(server, *case)
