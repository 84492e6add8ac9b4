"""Object counting: detectors, exemplar matching, verification, segmentation and CLIP-Count."""
