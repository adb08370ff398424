"""Generated clips, and the plain decode that every result is compared with."""

from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from functools import wraps

import av
import numpy as np

B_FRAMES = {"x264-params": "keyint=12:min-keyint=12:scenecut=0:bframes=3:b-adapt=0"}
QUICK = {
    "libx264": B_FRAMES,
    "libx265": {"x265-params": "keyint=12:scenecut=0:bframes=3:b-adapt=0:log-level=none:pools=none"},
    "libvpx-vp9": {"g": "12", "cpu-used": "4"},
    "libvpx": {"g": "12"},
    "libsvtav1": {"g": "12", "preset": "12", "svtav1-params": "lp=1"},
}


def picture(number, size=(96, 64)):
    """A moving, coloured scene in which no two frames and no two corners look alike."""
    width, height = size
    y, x = np.mgrid[:height, :width]
    waves = 127 + 100 * np.sin((x + 2 * number) / 5) * np.cos((y - number) / 7)
    rgb = np.stack([x * 255 // width, waves, (y * 200 // height + 3 * number) % 256], -1).astype(np.uint8)
    left = 3 * number % max(width - 8, 1)
    rgb[4:12, left : left + 8] = 255
    return rgb


def in_own_thread(write):
    """Under root, SVT-AV1 gives its caller real-time priority, which every later child process inherits."""

    @wraps(write)
    def run(*arguments, **options):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(write, *arguments, **options).result()

    return run


@in_own_thread
def write_clip(
    path,
    frames=48,
    codec="libx264",
    size=(96, 64),
    rate=24,
    *,
    pix_fmt="yuv420p",
    options=None,
    muxer=None,
    times=None,
    audio=False,
    prepare=None,
):
    """Encode `frames` pictures, at `rate` or at `times` in milliseconds. `prepare` may change the stream."""
    with av.open(str(path), "w", options=muxer or {}) as container:
        stream = container.add_stream(codec, rate=rate, options=QUICK.get(codec, {}) | (options or {}))
        stream.width, stream.height, stream.pix_fmt, stream.thread_count = *size, pix_fmt, 1
        tick = stream.codec_context.time_base = Fraction(1, 1000) if times else 1 / Fraction(rate)
        if prepare:
            prepare(stream)
        sound = container.add_stream("aac", rate=8000, layout="mono") if audio else None
        for number, pts in enumerate(times or range(frames)):
            frame = av.VideoFrame.from_ndarray(picture(number, size), format="rgb24")
            frame.pts, frame.time_base = pts, tick
            container.mux(stream.encode(frame))
            if sound:
                container.mux(sound.encode(silence(8000 // rate)))
        container.mux(stream.encode())
        if sound:
            container.mux(sound.encode())
    return path


def silence(samples):
    frame = av.AudioFrame.from_ndarray(np.zeros((1, samples), np.float32), format="fltp", layout="mono")
    frame.sample_rate = 8000
    return frame


def remux(sources, path, *, keep=lambda number, packet: True, shift=0, muxer=None):
    """Join the video packets of `sources` without encoding, `shift` seconds earlier."""
    with av.open(str(path), "w", options=muxer or {}) as output:
        stream, offset = None, -Fraction(shift)
        for source in sources:
            with av.open(str(source)) as container:
                track = container.streams.video[0]
                stream = stream or output.add_stream_from_template(track)
                packets = [packet for packet in container.demux(track) if packet.size]
                ticks = round(offset / track.time_base)
                for number, packet in enumerate(packets):
                    if keep(number, packet):
                        packet.pts, packet.dts, packet.stream = packet.pts + ticks, packet.dts + ticks, stream
                        output.mux(packet)
                offset += len(packets) / track.average_rate
    return path


def plain_decode(path, keep=None):
    """Every frame, upright (None for those not in `keep`), and its time from the first."""
    frames, times = [], []
    with av.open(str(path)) as container:
        for index, frame in enumerate(container.decode(video=0)):
            frames.append(_upright(frame) if keep is None or index in keep else None)
            times.append(frame.time)
    return frames, np.array(times) - times[0]


def _upright(frame):
    rgb = frame.to_ndarray(format="rgb24")
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return rgb
    # Move each pixel to where the matrix sends it.
    a, b, _, c, d = np.rint(np.frombuffer(bytes(matrix), np.int32)[:5] / 65536).astype(int)
    y, x = np.ogrid[: frame.height, : frame.width]
    to_x, to_y = (a * x, d * y) if a else (c * y, b * x)
    to_x, to_y = to_x - to_x.min(), to_y - to_y.min()
    upright = np.empty((to_y.max() + 1, to_x.max() + 1, 3), np.uint8)
    upright[to_y, to_x] = rgb
    return upright
