import pytest

from tests.media.video.clips import plain_decode, write_clip


@pytest.fixture(scope="session")
def clip_path(tmp_path_factory):
    """Two seconds at 24 frames a second, with B-frames and a keyframe every 12 frames."""
    return write_clip(tmp_path_factory.mktemp("video") / "clip.mp4")


@pytest.fixture(scope="session")
def clip_frames(clip_path):
    return plain_decode(clip_path)[0]
