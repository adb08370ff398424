"""Images and video as upright RGB arrays."""

from loadstone.media.images import read_image

__all__ = ["read_image"]
