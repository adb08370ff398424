"""Images and video as upright RGB arrays."""

from loadstone.media.images import read_image
from loadstone.media.video import Clip, read_video

__all__ = ["Clip", "read_image", "read_video"]
