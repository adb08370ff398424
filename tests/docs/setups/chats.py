from PIL import Image


def prepare(folder):
    Image.effect_mandelbrot((640, 480), (-2, -1, 1, 1), 30).convert("RGB").save(folder / "photo.jpg")
