"""Images and video as upright RGB arrays, and audio as mono samples."""

from loadstone.media.audio import read_audio
from loadstone.media.images import read_image
from loadstone.media.video import Clip, read_video

__all__ = ["Clip", "read_audio", "read_image", "read_video"]
