from PIL import Image

from tests.media.video.clips import picture, write_clip


def prepare(folder):
    options = {"x264-params": "keyint=30:scenecut=0", "preset": "superfast"}
    write_clip(folder / "walk.mp4", 240, size=(320, 180), rate=30, options=options)
    (folder / "frames").mkdir()
    for number in range(3):
        Image.fromarray(picture(number)).save(folder / "frames" / f"{number}.png")
