"""Reference counters that score the benchmarks. They never guide a search, and share no weights with one that does.

The demo's evaluator learns nothing. It fits the demo's sprites to the image by template matching and least squares.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.transforms.functional import gaussian_blur

from ...core.errors import InvalidInputError
from ...counters.color_filter import ColorFilterCounter
from ...counters.detection_counter import DetectionCounter
from ...counters.labels import find_class_indices
from ...demo import DEMO_NOUNS, DEMO_STYLES, IMAGE_SIZE
from ...demo.scenes import WINDOW_SIZE, draw_objects
from ...demo.sprites import render_background, render_sprites

MIN_OPACITY_BY_STYLE = {"photo": 0.8, "painting": 0.8, "cartoon": 0.8, "sketch": 0.6}  # a decoder fades thin lines
MAX_BACKGROUND_RESIDUAL = 0.055  # color difference, on uncovered background
MAX_COLOR_RESIDUAL = 0.3  # color difference, anywhere
MAX_SHAPE_ERROR = 0.12  # as a fraction of the sprite's energy
MIN_RELATIVE_DISTANCE = 0.55  # between centers, as a fraction of the sum of the radii; nearer objects occlude
TEMPLATE_RADII = 9.5 * (25 / 9.5) ** torch.linspace(0, 1, 9)  # a slightly wider range than the demo learned
FFT_SIZE = ((IMAGE_SIZE + WINDOW_SIZE // 2) // 2,) * 2  # at half resolution, with room for a template to overhang
MIN_MATCH_SIMILARITY = 0.5  # squared cosine
MIN_MATCH_OPACITY = 0.35
MIN_VISIBLE_FRACTION = 0.4  # of a sprite


@dataclass(frozen=True)
class Evaluation:
    counts: tuple[int, ...]
    boxes: Tensor  # [K, 4], of all counted objects
    artifact: str = ""  # why the image is not clean


class DetectorEvaluator:
    """It detects no artifacts."""

    def __init__(self, counter: DetectionCounter) -> None:
        self.detector = counter.detector
        self.counter = ColorFilterCounter(counter)
        self.get_fingerprint = counter.get_fingerprint
        self.validate_nouns = self.counter.validate_nouns

    @torch.no_grad()
    def evaluate_image(self, image: Tensor, nouns: Sequence[str]) -> Evaluation:
        boxes = [entry.boxes[: entry.positive_count] for entry in self.counter.detect_objects(image, nouns)]
        return Evaluation(tuple(map(len, boxes)), torch.cat(boxes))


class DemoEvaluator:
    def get_fingerprint(self) -> str:
        return "drawings"

    def validate_nouns(self, nouns: Sequence[str]) -> None:
        _find_class_ids(nouns)

    def evaluate_image(self, image: Tensor, nouns: Sequence[str]) -> Evaluation:
        if image.shape[-2:] != (IMAGE_SIZE, IMAGE_SIZE):
            size = f"{image.shape[-1]} x {image.shape[-2]}"
            raise InvalidInputError(f"The demo's evaluator takes only {IMAGE_SIZE} px images, not {size}.")
        image = image[0].cpu()
        class_ids = _find_class_ids(nouns)
        scene = estimate_scene(image)
        counted = scene[torch.isin(scene.class_ids, torch.tensor(class_ids))]
        boxes = torch.cat([counted.centers - counted.radii[:, None], counted.centers + counted.radii[:, None]], 1)
        counts = tuple(int((counted.class_ids == class_id).sum()) for class_id in class_ids)
        return Evaluation(counts, boxes, _find_artifact(image, scene))


def _find_class_ids(nouns: Sequence[str]) -> list[int]:
    return [index for (index,) in find_class_indices(nouns, dict(enumerate(DEMO_NOUNS)), "The demo's evaluator")]


@dataclass(frozen=True)
class SceneEstimate:
    style: int
    background: Tensor  # [3, H, W]
    horizon: Tensor  # [W], in pixels from the top
    class_ids: Tensor  # [K]
    centers: Tensor  # [K, 2]
    radii: Tensor  # [K]
    opacities: Tensor  # [K]

    def __getitem__(self, keep: Tensor) -> "SceneEstimate":
        objects = (self.class_ids[keep], self.centers[keep], self.radii[keep], self.opacities[keep])
        return SceneEstimate(self.style, self.background, self.horizon, *objects)

    def render_image(self) -> Tensor:
        opacities = self.opacities.clamp(0, 1)
        return draw_objects(self.background, self.style, self.class_ids, self.centers, self.radii, opacities)


def estimate_scene(image: Tensor) -> SceneEstimate:
    """Return the objects of `image` [3, 256, 256] whose opacity is over 0.5."""
    no_objects = (torch.zeros(0).long(), torch.zeros(0, 2), torch.zeros(0), torch.zeros(0))
    scene = SceneEstimate(*_estimate_background(image), *no_objects)
    for _ in range(8):  # each round finds one more layer of a cluster
        extended = _match_templates(image, scene)
        if len(extended.class_ids) == len(scene.class_ids):
            break
        scene = _refine_objects(image, extended)
    if len(scene.class_ids):
        scene = _prune_duplicates(image, _refine_objects(image, scene))
        scene = _refine_objects(image, _refine_objects(image, scene))
    return scene[scene.opacities > 0.5]


def _find_artifact(image: Tensor, scene: SceneEstimate) -> str:
    """Return the name that records and contact sheets give to the first artifact, or ""."""
    has_objects = len(scene.class_ids) > 0
    distances = _compute_relative_distances(scene.centers, scene.radii)
    if has_objects and float(distances.fill_diagonal_(torch.inf).min()) < MIN_RELATIVE_DISTANCE:
        return "heap"
    is_translucent = (scene.opacities < MIN_OPACITY_BY_STYLE[DEMO_STYLES[scene.style]]).any()
    if is_translucent or _compute_background_residual(image, scene) > MAX_BACKGROUND_RESIDUAL:
        return "ghost"
    if has_objects and _compute_shape_errors(image, scene).max() > MAX_SHAPE_ERROR:
        return "misshapen"
    return "stray" if _smooth_images(image - scene.render_image(), 2.0).norm(dim=0).max() > MAX_COLOR_RESIDUAL else ""


def _smooth_images(images: Tensor, sigma: float = 1.0) -> Tensor:
    """Halve the size and blur, so that a decoder's softness and a one-pixel shift are not errors."""
    return gaussian_blur(F.avg_pool2d(images, 2), [2 * round(2 * sigma) + 1] * 2, [sigma] * 2)


def _smooth_rows(values: Tensor, weights: Tensor, sigma: float) -> Tensor:
    """Return a weighted Gaussian average along the last axis, which also fills positions of zero weight."""
    positions = torch.arange(values.shape[-1]).float()
    kernel = torch.exp(-0.5 * ((positions - positions[:, None]) / sigma) ** 2) + 1e-9
    return (values * weights) @ kernel / (weights @ kernel).clamp(min=1e-20)


def _estimate_background(image: Tensor) -> tuple[int, Tensor, Tensor]:
    """Return the style whose background colors are most frequent, a smooth background, and a smooth horizon."""
    sky_mask, brightness = torch.meshgrid(torch.arange(2.0), torch.linspace(-0.4, 1.4, 12), indexing="ij")
    styles = range(len(DEMO_STYLES))
    palettes = torch.stack([render_background(style, sky_mask, brightness).movedim(0, -1) for style in styles])
    pixels = image[:, ::4, ::4].flatten(1).T
    style = int(torch.cdist(pixels, palettes.flatten(1, 2)).amin(-1).clamp(max=0.1).mean(1).argmin())
    distances = torch.cdist(image.flatten(1).T, palettes[style]).amin(-1).view(2, IMAGE_SIZE, IMAGE_SIZE)  # ground, sky

    # A column's horizon is where sky above and ground below fit best. An object on it flattens that minimum.
    cost = F.pad((distances[1].clamp(max=0.08) - distances[0].clamp(max=0.08)).cumsum(0), (0, 0, 1, 0))
    min_cost, row = cost.min(0)
    neighbor_cost = cost.gather(0, (row + torch.tensor([[-6], [6]])).clamp(0, IMAGE_SIZE))
    sharpness = (neighbor_cost.amin(0) - min_cost + 1e-3) ** 4
    coarse_horizon = _smooth_rows(row.float(), sharpness, 20)
    horizon = _smooth_rows(row.float(), sharpness * torch.exp(-(((row - coarse_horizon) / 6) ** 2)) + 1e-14, 4)
    is_sky = ((horizon - torch.arange(IMAGE_SIZE)[:, None] - 0.5) / 4 + 0.5).clamp(0, 1)

    regions = torch.stack([1 - is_sky, is_sky])[:, None]
    weights = (regions == 1) * (1 - F.max_pool2d((distances[:, None] > 0.05).float(), 5, 1, 2)) + 1e-6
    row_colors = _smooth_rows(image, weights, 20)
    row_weights = _smooth_rows(weights, torch.ones(IMAGE_SIZE), 20)
    return style, (_smooth_rows(row_colors.mT, row_weights.mT, 20).mT * regions).sum(0), horizon


@lru_cache(maxsize=len(DEMO_STYLES))
def _get_templates(style: int) -> tuple[Tensor, Tensor, list[Tensor]]:
    """Return each template's class id and radius, and the kernels' spectra for the four sums of `_match_templates`."""
    class_ids, radii = torch.cartesian_prod(torch.arange(len(DEMO_NOUNS)).float(), TEMPLATE_RADII).T
    rgba = _smooth_images(render_sprites(style, class_ids.long(), torch.ones(len(class_ids), 2), radii, WINDOW_SIZE))
    c, alpha = rgba.split([3, 1], dim=1)
    tt_kernel = [c.square().sum(1, keepdim=True), -2 * alpha * c, alpha**2]
    kernels = ([c, -alpha], tt_kernel, [(4 * alpha).clamp(max=1)], [alpha])
    spectra = [torch.fft.rfft2(torch.cat(kernel, 1), FFT_SIZE).conj().resolve_conj() for kernel in kernels]
    return class_ids.long(), radii, spectra


def _match_templates(image: Tensor, scene: SceneEstimate) -> SceneEstimate:
    """Add the objects that best explain the uncovered area. No two new ones touch.

    A sprite with premultiplied color c and coverage alpha changes the background b by t = c - alpha b. With the
    residual r of `image`, its similarity is (r.t)^2 / (t.t r.r), and its opacity is r.t / t.t.
    """
    class_ids, radii, spectra = _get_templates(scene.style)
    b = _smooth_images(scene.background)
    r = _smooth_images(image - scene.render_image())
    uncovered = (_smooth_images(_compute_transmittance(scene)) > 0.6).float()
    ones = torch.ones_like(uncovered)
    rb, bb, rr = ((x * y).sum(0, keepdim=True) for x, y in ((r, b), (b, b), (r, r)))

    def correlate_fields(fields: list[Tensor], spectrum: Tensor) -> Tensor:
        channels = torch.fft.rfft2(F.pad(torch.cat(fields) * uncovered, (WINDOW_SIZE // 4, 0, WINDOW_SIZE // 4, 0)))
        total = spectrum[:, 0] * channels[0]
        for index in range(1, len(channels)):
            total.addcmul_(spectrum[:, index], channels[index])
        return torch.fft.irfft2(total, FFT_SIZE)[:, : IMAGE_SIZE // 2, : IMAGE_SIZE // 2]

    rt, tt, rr, area = map(correlate_fields, ([r, rb], [ones, b, bb], [rr], [ones]), spectra)
    opacity = rt / tt.clamp(min=1e-3)
    similarity = opacity * rt / rr.clamp(min=1e-3) - 0.3 * (opacity - 0.95).abs().clamp(max=0.5)  # opaque is likelier
    is_valid = (opacity > MIN_MATCH_OPACITY) & (area > MIN_VISIBLE_FRACTION * spectra[3][:, :, :1, 0].real)
    similarity, best_templates = (similarity * is_valid).max(0)
    threshold = max(MIN_MATCH_SIMILARITY, float(similarity.max()) - 0.2)
    peaks = ((similarity == F.max_pool2d(similarity[None], 7, 1, 3)[0]) & (similarity > threshold)).nonzero()
    y, x = peaks[similarity[tuple(peaks.T)].argsort(descending=True)].T
    indices = best_templates[y, x]
    centers = 2 * torch.stack([x, y], 1) + 1.0
    keep = ~(_compute_relative_distances(centers, radii[indices]) < 0.9).tril(-1).any(1)
    return replace(
        scene,
        class_ids=torch.cat([scene.class_ids, class_ids[indices][keep]]),
        centers=torch.cat([scene.centers, centers[keep]]),
        radii=torch.cat([scene.radii, radii[indices][keep]]),
        opacities=torch.cat([scene.opacities, opacity[indices, y, x][keep]]),
    )


def _compute_relative_distances(centers: Tensor, radii: Tensor) -> Tensor:
    """Return the [K, K] distances between `centers`, as fractions of the sums of `radii`."""
    return torch.cdist(centers, centers) / (radii + radii[:, None])


def _compute_transmittance(scene: SceneEstimate) -> Tensor:
    """Return the [1, H, W] fraction of the background that would be visible if every object were opaque."""
    opaque = replace(scene, opacities=torch.ones(len(scene.class_ids)))
    on_white = replace(opaque, background=torch.ones_like(scene.background)).render_image()
    return (on_white - replace(opaque, background=torch.zeros_like(scene.background)).render_image())[:1]


def _crop_windows(image: Tensor, scene: SceneEstimate) -> Tensor:
    padded = F.pad(image, (WINDOW_SIZE // 2,) * 4)
    corners = scene.centers.round().long().tolist()
    return torch.stack([padded[:, y : y + WINDOW_SIZE, x : x + WINDOW_SIZE] for x, y in corners])


def _compute_visibility(scene: SceneEstimate) -> Tensor:
    """Return the [K, 1, size, size] part of each object's window that is in the image and behind no nearer object."""
    corners = scene.centers.round().long()
    transmittance = F.pad(torch.ones(1, IMAGE_SIZE, IMAGE_SIZE), (WINDOW_SIZE // 2,) * 4)
    alphas = render_sprites(scene.style, scene.class_ids, scene.centers - corners, scene.radii, WINDOW_SIZE)[:, 3:]
    visibility = torch.empty_like(alphas)
    for index in scene.centers[:, 1].argsort(descending=True).tolist():
        x, y = corners[index].tolist()
        window = transmittance[:, y : y + WINDOW_SIZE, x : x + WINDOW_SIZE]
        visibility[index] = window
        window *= 1 - alphas[index] * scene.opacities[index].clamp(0, 1)
    return visibility


def _render_differences(scene: SceneEstimate, perturbations: list[tuple[float, float, float]]) -> Tensor:
    """Return [K, P, 3, h, w]: how each opaque object changes the background, per perturbation of x, y and radius."""
    offsets = scene.centers - scene.centers.round()
    backgrounds = _crop_windows(scene.background, scene)
    visibility = _compute_visibility(scene)
    differences = []
    for dx, dy, dr in perturbations:
        shifted = offsets + torch.tensor([dx, dy])
        rgba = render_sprites(scene.style, scene.class_ids, shifted, scene.radii + dr, WINDOW_SIZE)
        differences.append(_smooth_images((rgba[:, :3] - rgba[:, 3:] * backgrounds) * visibility))
    return torch.stack(differences, 1)


def _refine_objects(image: Tensor, scene: SceneEstimate) -> SceneEstimate:
    """Take one Gauss-Newton step on every object's position, radius and opacity."""
    t, *perturbed = _render_differences(scene, [(0, 0, 0), (0.5, 0, 0), (0, 0.5, 0), (0, 0, 0.5)]).flatten(2).unbind(1)
    opacity = scene.opacities.clamp(0, 1)
    jacobian = torch.stack([*(opacity[:, None] * (other - t) / 0.5 for other in perturbed), t], 1)
    error = _smooth_images(_crop_windows(image - scene.render_image(), scene)).flatten(1)
    normal_matrix = jacobian @ jacobian.mT + 1e-4 * torch.eye(4)
    step = torch.linalg.solve(normal_matrix, jacobian @ error[..., None])[..., 0].clamp(-2, 2)
    centers = (scene.centers + step[:, :2]).clamp(0, IMAGE_SIZE)
    radii = (scene.radii + step[:, 2]).clamp(8, 27)
    return replace(scene, centers=centers, radii=radii, opacities=opacity + step[:, 3])


def _compute_shape_errors(image: Tensor, scene: SceneEstimate) -> Tensor:
    """Return the energy of the residual on and just around each object, as a fraction of the object's energy."""
    energy = _render_differences(scene, [(0, 0, 0)])[:, 0].square().sum(1, keepdim=True)
    support = F.max_pool2d((energy > 0.02 * energy.amax((2, 3), keepdim=True)).float(), 3, 1, 1)
    weights = support * F.avg_pool2d(_compute_visibility(scene), 2)
    error = _smooth_images(_crop_windows(image - scene.render_image(), scene)).square().sum(1, keepdim=True)
    return (error * weights).sum((1, 2, 3)) / energy.sum((1, 2, 3)).clamp(min=1e-6)


def _compute_background_residual(image: Tensor, scene: SceneEstimate) -> Tensor:
    """Return the largest residual at about an object's scale, away from the objects' edges and the horizon."""
    is_off_horizon = (torch.arange(IMAGE_SIZE)[:, None] - scene.horizon).abs() > 7
    mask = F.avg_pool2d(is_off_horizon * (F.max_pool2d(1 - _compute_transmittance(scene), 5, 1, 2) < 0.3).float(), 2)
    error = F.avg_pool2d(image - scene.render_image(), 2)
    low_pass = gaussian_blur(torch.cat([error * mask, mask]), [41, 41], [10.0, 10.0])  # the background's unevenness
    energy = (error - low_pass[:3] / low_pass[3:].clamp(min=1e-3)).square().sum(0, keepdim=True) * mask
    return gaussian_blur(energy, [13, 13], [3.0, 3.0]).max().sqrt()


def _prune_duplicates(image: Tensor, scene: SceneEstimate) -> SceneEstimate:
    """Remove each object that overlaps an earlier one and explains little: it only fitted that one's edge."""

    def compute_error(mask: Tensor) -> Tensor:
        return _smooth_images(image - scene[mask].render_image()).square().sum()

    keep = torch.ones(len(scene.class_ids), dtype=torch.bool)
    is_overlapping = (_compute_relative_distances(scene.centers, scene.radii) < 0.65).tril(-1).any(1)
    for index in is_overlapping.nonzero()[:, 0].tolist():
        is_current = torch.arange(len(keep)) == index
        energy = _smooth_images(scene[is_current].render_image() - scene.background).square().sum()
        if compute_error(keep & ~is_current) - compute_error(keep) < 0.25 * energy:
            keep &= ~is_current
    return scene[keep]
