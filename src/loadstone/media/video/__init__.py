"""Video: describe a clip from its packets, choose frames by arithmetic, then decode only those."""

from loadstone.media.video.clip import Clip, Video
from loadstone.media.video.frame_lists import frame_names, is_frame_list
from loadstone.media.video.read import probe_video, read_video
from loadstone.media.video.sampling import choose_frames, frames_between, nearest_keyframes, sample

__all__ = [
    "Clip",
    "Video",
    "choose_frames",
    "frame_names",
    "frames_between",
    "is_frame_list",
    "nearest_keyframes",
    "probe_video",
    "read_video",
    "sample",
]
