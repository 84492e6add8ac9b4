"""Each detector against its library's pre- and post-processing."""

import subprocess
import sys
import textwrap

import numpy as np
import pytest
import torch
import transformers as hf
from fixtures import REPOSITORY_ROOT, draw_scene
from tiny_detectors import create_tiny_model
from torchvision.ops import nms

from count_token import demo
from count_token.core.errors import ModelLoadError
from count_token.core.image_io.tensors import from_pil, resize_image, to_pil
from count_token.counters.labels import COCO_LABELS
from count_token.counters.registry import load_detector, resolve_detector
from count_token.counters.segmentation import select_mask
from count_token.counters.tta import View, create_tile_views
from count_token.counters.types import Detections
from count_token.counters.yolo import isolate_ultralytics

IMAGE_SIZES = [(256, 256), (152, 256)]
NOUNS = ["apples", "cats", "dogs"]


def draw_image(size):
    return to_pil(draw_scene(apple=9, cat=4)[..., : size[0], : size[1]])


def load_from_path(path):
    return load_detector(resolve_detector(str(path)))


@pytest.fixture(scope="module", params=["detr", "yolos", "rt-detr", "owlv2"])
def saved_model(request, tmp_path_factory):
    """A tiny network, its processor and the directory that they are saved in."""
    torch.manual_seed(0)
    network, processor = create_tiny_model(request.param)
    for weight in network.parameters():  # at their initial values, some give the same output for every image
        if weight.ndim > 1:
            weight.data.normal_(0, weight.shape[1:].numel() ** -0.5)
    directory = tmp_path_factory.mktemp(request.param)
    network.save_pretrained(directory)
    processor.save_pretrained(directory)
    return network.eval(), processor, directory


@pytest.fixture(scope="module")
def detector(saved_model):
    return load_from_path(saved_model[-1])


def assert_contains(boxes, scores, expected, *, box_tolerance, score_tolerance):
    """Assert that each of the `expected` detections is among `boxes` [Q, 4] with its class's `scores` [Q, classes]."""
    assert len(expected) > 3
    for box, score, class_id in zip(expected.boxes, expected.scores, expected.class_ids, strict=True):
        is_near = (boxes - box).abs().amax(1) < box_tolerance
        assert ((scores[is_near, class_id] - score).abs() < score_tolerance).any()


def to_detections(output):
    return Detections(output["boxes"], output["scores"], class_ids=output["labels"])


@pytest.mark.parametrize("size", IMAGE_SIZES)
def test_transformers_detector_matches_library(saved_model, detector, size):
    network, processor, _ = saved_model
    image = from_pil(draw_image(size)).requires_grad_()
    with torch.no_grad():
        if isinstance(processor, hf.Owlv2Processor):
            text = [[f"a photo of a {noun[:-1]}" for noun in NOUNS]]
            raw = network(**processor(text=text, images=draw_image(size), return_tensors="pt"))
            (expected,) = processor.post_process_grounded_object_detection(raw, threshold=0, target_sizes=[size])
        else:  # as floats, since the library rounds a resize of bytes, and RT-DETR may then select other queries
            raw = network(**processor(images=image[0], do_rescale=False, return_tensors="pt"))
            (expected,) = processor.post_process_object_detection(raw, threshold=0, target_sizes=[size])
    output = detector.detect_boxes(image, NOUNS)
    assert_contains(output.boxes[0], output.scores[0], to_detections(expected), box_tolerance=0.2, score_tolerance=2e-3)
    (gradient,) = torch.autograd.grad(output.scores.sum(), image)
    assert gradient.isfinite().all()
    assert gradient.any()
    mirrored = detector.detect_boxes(image.flip(-1), NOUNS, input_scale=0.8)
    assert not torch.allclose(mirrored.scores.sum(1), output.scores.sum(1), atol=1e-5)


def test_batched_views_match_single_views(detector):
    image = from_pil(draw_image((256, 256)))
    views = [*create_tile_views(image, (2, 2)), View(image[..., 30:90, 20:60], 0.3, origin=(20, 30))]
    for view, output in zip(views, detector.detect_in_views(views, NOUNS), strict=True):
        expected = detector.detect_boxes(view.image, NOUNS, view.input_scale)
        assert torch.allclose(output.scores, expected.scores[0], atol=1e-3)
        assert torch.allclose(output.boxes, view.restore_boxes(expected.boxes[0]), atol=0.1)


class FakeMpsTensor(torch.Tensor):
    """Raises for the operations that an Apple GPU, or a torchvision built without its kernels, lacks."""

    is_mps = True

    def cpu(self):
        return self.as_subclass(torch.Tensor)

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if (kwargs or {}).get("antialias") or "nms" in str(function):
            raise NotImplementedError(function)
        return super().__torch_function__(function, types, args, kwargs)


def test_resize_keeps_gradient_when_device_lacks_antialiasing(detector):
    image = draw_scene(apple=3).requires_grad_()
    mps_image = image.as_subclass(FakeMpsTensor)
    with pytest.raises(NotImplementedError):
        torch.nn.functional.interpolate(mps_image, 224, mode="bicubic", antialias=True)
    for resize in (lambda x: resize_image(x, (224, 224), mode="bicubic"), lambda x: detector.preprocess_images(x, 1)):
        expected, actual = (torch.autograd.grad(resize(x).square().sum(), image)[0] for x in (image, mps_image))
        assert torch.equal(actual, expected)


def test_counter_detects_objects_when_device_lacks_nms(loader):
    image = draw_scene(apple=3).requires_grad_().as_subclass(FakeMpsTensor)
    counter = loader.load_counter(None, ["apples"], is_demo=True)
    assert counter.detect_objects(image, ["apples"])[0].positive_count == 3


@pytest.mark.slow
@pytest.mark.parametrize("size", [(800, 800), (800, 1200)])
def test_real_detr_matches_library(size):
    """The sizes need no resize: the library rounds that to bytes, which is enough to shift DETR's weak boxes."""
    detector = load_detector(resolve_detector("auto", [NOUNS]))
    image = from_pil(draw_image((256, 256)).resize(size[::-1]))
    raw = detector.network(**detector.processor(images=image[0], do_rescale=False, return_tensors="pt"))
    (expected,) = detector.processor.post_process_object_detection(raw, threshold=0, target_sizes=[size])
    boxes, scores = detector.predict_boxes(image, nouns=[], input_scale=1.0)
    assert_contains(boxes[0], scores[0], to_detections(expected), box_tolerance=0.1, score_tolerance=1e-3)


@pytest.fixture(scope="module", params=["demo", "yolov9t", "yolov10n", "yolo11n-seg", "yolo26n"])
def yolo_path(request, tmp_path_factory):
    if request.param == "demo":
        return demo.DETECTOR_PATH
    with isolate_ultralytics():
        from ultralytics import YOLO

        torch.manual_seed(0)
        network = YOLO(f"{request.param}.yaml").model
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1
    images = torch.cat([draw_scene(apple=9), draw_scene("cartoon", cat=20), *torch.rand(4, 1, 3, 256, 256)])
    with torch.no_grad():  # without real batch statistics, the image's signal vanishes
        network.train()(images)
    network.names = dict(enumerate(COCO_LABELS))
    path = tmp_path_factory.mktemp("yolo") / f"random-{request.param}.pt"
    torch.save({"model": network.eval().half(), "train_args": {"imgsz": 256}}, path)
    return path


def run_ultralytics(path, image, **options):
    with isolate_ultralytics():
        from ultralytics import YOLO

        thread_count = torch.get_num_threads()
        (result,) = YOLO(path).predict(image, verbose=False, device="cpu", **options)
        torch.set_num_threads(thread_count)
    return result


@pytest.mark.parametrize("size", IMAGE_SIZES)
def test_yolo_matches_ultralytics(yolo_path, size):
    detector = load_from_path(yolo_path)
    min_score = 0.5 if yolo_path == demo.DETECTOR_PATH else 1e-6
    result = run_ultralytics(yolo_path, draw_image(size), conf=min_score, max_det=20)
    class_ids = [class_id for class_id, name in detector.labels.items() if name != "mouse"]
    boxes = result.boxes[np.isin(result.boxes.cls, class_ids)]
    expected = Detections(boxes.xyxy, boxes.conf.log(), torch.searchsorted(torch.tensor(class_ids), boxes.cls.long()))
    image = from_pil(draw_image(size)).contiguous().requires_grad_()
    output = detector.detect_boxes(image, [detector.labels[class_id] for class_id in class_ids])
    assert_contains(output.boxes[0], output.scores[0].log(), expected, box_tolerance=0.2, score_tolerance=0.01)
    assert torch.autograd.grad(output.scores.sum(), image)[0].any()


def test_yolo_matches_ultralytics_when_image_is_resized():
    image = draw_image((152, 256)).resize((517, 333))
    boxes = run_ultralytics(demo.DETECTOR_PATH, image, conf=0.5).boxes
    expected = Detections(boxes.xyxy, boxes.conf, class_ids=boxes.cls.long())
    detector = load_from_path(demo.DETECTOR_PATH)
    output = detector.detect_boxes(from_pil(image), list(detector.labels.values()))
    assert_contains(output.boxes[0], output.scores[0], expected, box_tolerance=0.5, score_tolerance=0.02)
    scores = output.scores[0].amax(1)
    assert (scores[nms(output.boxes[0], scores, 0.7)] > 0.5).sum() == len(expected)


def test_yolo_masks_match_ultralytics(yolo_path):
    detector = load_from_path(yolo_path)
    image = draw_image((152, 256))
    if "seg" not in yolo_path.name:
        assert detector.segment_objects(from_pil(image), "apples") is None
        return
    result = run_ultralytics(yolo_path, image, conf=1e-6, max_det=8, retina_masks=True)
    assert len(result.boxes) > 2
    for box, class_id, expected in zip(result.boxes.xyxy, result.boxes.cls, result.masks.data.bool(), strict=True):
        mask = torch.zeros_like(expected)
        select_mask(detector.segment_objects(from_pil(image), detector.labels[int(class_id)]), box).draw_into(mask)
        assert (mask & expected).sum() > 0.85 * (mask | expected).sum()


def test_yolo_preserves_process_state(tmp_path):
    """Runs in a new process: most changes happen at the first import, and pytest itself disables the telemetry."""
    script = f"""
        import importlib.util, os, sys, warnings
        import cv2, numpy, PIL.Image, torch, torchvision
        spec = importlib.util.spec_from_file_location("extension", {str(REPOSITORY_ROOT / "__init__.py")!r})
        sys.modules["extension"] = importlib.util.module_from_spec(spec)
        from extension.counters.detection_counter import DetectionCounter
        from extension.counters.registry import load_detector, resolve_detector

        def get_state():
            functions = torch.save, torch.load, PIL.Image.open, cv2.imread
            safe_globals = set(torch.serialization.get_safe_globals())
            settings = str(torch.ones(40) / 3), numpy.get_printoptions(), safe_globals, warnings.filters[:]
            return dict(os.environ), torch.get_num_threads(), cv2.getNumThreads(), functions, settings

        def exit_on_network_access(event, arguments):
            if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname") or (
                event == "subprocess.Popen" and "pip" in str(arguments[1])
            ):
                print("network access:", event, flush=True)
                os._exit(1)

        sys.addaudithook(exit_on_network_access)
        torch.set_num_threads(12)
        original_load = torch.load  # another extension may patch it like this
        torch.load = lambda *args, **kwargs: original_load(*args, **{{"weights_only": False, **kwargs}})
        expected = get_state()
        DetectionCounter(load_detector(resolve_detector("demo"))).count_objects(torch.rand(1, 3, 64, 64), ["apples"])
        assert get_state() == expected, [(a, b) for a, b in zip(get_state(), expected) if a != b]
    """
    environment = {"HOME": str(tmp_path), "PATH": "/usr/bin:/bin"}
    process = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(script)], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert (process.returncode, process.stdout) == (0, ""), process.stderr
    assert not list(tmp_path.iterdir())


@pytest.fixture
def model_directory(tmp_path):
    directory = tmp_path / "Zoë's models"
    directory.mkdir()
    return directory


def test_yolo_loads_when_path_has_special_characters(model_directory):
    (model_directory / "valid.pt").write_bytes(demo.DETECTOR_PATH.read_bytes())
    assert load_from_path(model_directory / "valid.pt").labels[0] == "apple"


class PrintWhenUnpickled:
    def __reduce__(self):
        return print, ("unpickled",)


def test_yolo_error_names_file_when_file_is_invalid(model_directory, capsys):
    (model_directory / "yolov9t.pt").touch()
    (model_directory / "truncated.pt").write_bytes(demo.DETECTOR_PATH.read_bytes()[:9999])
    (model_directory / "text.pt").write_text("<html>")
    torch.save({"weight": torch.zeros(1)}, model_directory / "foreign.pt")
    torch.save({"model": PrintWhenUnpickled()}, model_directory / "code.pt")
    for name in ("yolov9t.pt", "truncated.pt", "text.pt", "foreign.pt", "code.pt", "yolov9c.pt"):
        with pytest.raises(ModelLoadError, match=name):
            load_from_path(model_directory / name)
    assert "unpickled" not in capsys.readouterr().out


def test_transformers_error_names_directory_when_weights_are_truncated(tmp_path):
    for component in create_tiny_model("yolos"):
        component.save_pretrained(tmp_path)
    weights_path = tmp_path / "model.safetensors"
    weights_path.write_bytes(weights_path.read_bytes()[:999])
    with pytest.raises(ModelLoadError, match=tmp_path.name):
        load_from_path(tmp_path)


def test_load_detector_silences_transformers_temporarily(tmp_path, capfd):
    network, processor = create_tiny_model("yolos")
    network.register_buffer("unused", torch.zeros(1))
    network.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    capfd.readouterr()
    hf.logging.set_verbosity_warning()
    hf.logging.enable_progress_bar()
    load_from_path(tmp_path)
    assert capfd.readouterr() == ("", "")
    assert hf.logging.get_verbosity() == hf.logging.WARNING
    hf.AutoModelForObjectDetection.from_pretrained(tmp_path)
    assert "Loading weights" in capfd.readouterr().err


def test_deprecation_fixture_records_message_when_verbosity_hides_it(logged_deprecations):
    hf.logging.set_verbosity_error()
    hf.logging.get_logger("transformers.models").warning_once("`made_up` is deprecated")
    assert logged_deprecations.pop() == "`made_up` is deprecated"
