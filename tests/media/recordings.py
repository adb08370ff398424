"""Generated recordings, and torchcodec's decode, which every result is compared with."""

import wave

import av
import numpy as np


def chirp(seconds, rate=16_000, channels=1, seed=0):
    """(samples, channels) in float32: no two stretches and no two channels sound alike."""
    time = np.arange(round(seconds * rate))[:, None] / rate
    pitch = 200 + 90 * np.arange(channels) + 30 * seed
    tone = 0.3 * np.sin(2 * np.pi * pitch * time * (1 + time % 7 / 5)) * (1.2 + np.sin(3 * time)) / 2
    return (tone + np.random.default_rng(seed).normal(0, 0.01, tone.shape)).astype(np.float32)


def write_wav(path, samples, rate=16_000):
    samples = samples if samples.ndim == 2 else samples[:, None]
    with wave.open(path if hasattr(path, "write") else str(path), "wb") as file:
        file.setparams((samples.shape[1], 2, rate, 0, "NONE", ""))
        file.writeframes((samples * 32767).astype("<i2").tobytes())
    return path


def add_sound(container, codec, samples, rate, bit_rate=None):
    """Add the stream now, and return the function that encodes it."""
    layout = {1: "mono", 2: "stereo", 6: "5.1"}[samples.shape[1]]
    stream = container.add_stream(codec, rate=rate, layout=layout, options={"strict": "-2"})
    if bit_rate:
        stream.bit_rate = bit_rate

    def encode():
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples.T), "fltp", layout)
        frame.sample_rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode()])

    return encode


def write_recording(path, codec, seconds, rate=44_100, channels=2, *, muxer=None, bit_rate=None):
    with av.open(str(path), "w", options=muxer or {}) as container:
        add_sound(container, codec, chirp(seconds, rate, channels), rate, bit_rate)()
    return path


def with_sound(video, path, seconds, codec="aac"):
    """A copy of a video that has a sound track."""
    with av.open(str(video)) as source, av.open(str(path), "w") as container:
        stream = container.add_stream_from_template(source.streams.video[0])
        encode = add_sound(container, codec, chirp(seconds, 48_000, 2), 48_000)
        for packet in source.demux(video=0):
            if packet.size:
                packet.stream = stream
                container.mux(packet)
        encode()
    return path


def retimed(video, path, move):
    """A copy in which `move(kind, seconds)` gives each packet's new time, or None to leave it out."""
    with av.open(str(video)) as source, av.open(str(path), "w") as container:
        streams = [container.add_stream_from_template(stream) for stream in source.streams]
        for packet in source.demux():
            seconds = float(packet.pts * packet.time_base) if packet.size else None
            if packet.size and (moved := move(packet.stream.type, seconds)) is not None:
                ticks = round((moved - seconds) / packet.time_base)
                packet.pts, packet.dts = packet.pts + ticks, packet.dts + ticks
                packet.stream = streams[packet.stream_index]
                container.mux(packet)
    return path


def reference(source, rate=16_000):
    from torchcodec.decoders import AudioDecoder

    return AudioDecoder(str(source), sample_rate=rate, num_channels=1).get_all_samples().data[0].numpy()


def plain_decode(source, rate=16_000):
    """PyAV from start to end, a frame at a time."""
    with av.open(source if hasattr(source, "read") else str(source)) as container:
        resampler = av.AudioResampler("flt", "mono", rate)
        frames = [*container.decode(audio=0), None]
        return np.concatenate([out.to_ndarray()[0] for frame in frames for out in resampler.resample(frame)])
