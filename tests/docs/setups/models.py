from tests.media.video.clips import write_clip


def prepare(folder):
    write_clip(folder / "clip.mp4", frames=96, rate=24)
