"""Probe the media of a conversation, and choose the frames of its videos."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from loadstone.arguments import flag
from loadstone.chat.errors import locate
from loadstone.chat.families.layout import Sampling
from loadstone.chat.families.protocol import Family
from loadstone.chat.messages.conversation import Medium
from loadstone.chat.modalities import AUDIO, IMAGE, VIDEO, Modality
from loadstone.chat.plan import Probed, SampledVideo
from loadstone.errors import LoadstoneError, UsageError, warn
from loadstone.limits import Limits
from loadstone.media.audio import Recording, probe_audio
from loadstone.media.images import probe_image
from loadstone.media.sources import resolve_source
from loadstone.media.video import (
    Clip,
    Video,
    choose_frames,
    is_frame_list,
    nearest_keyframes,
    probe_video,
)


def probe_media(
    media: Sequence[Medium], family: Family, allow_urls: bool, limits: Limits
) -> dict[Medium, Probed]:
    if not media:
        return {}
    context = _Context(family, sum(medium.modality is VIDEO for medium in media), allow_urls, limits)
    found: dict[Medium, Probed] = {}
    for medium, options in zip(media, family.part_options(media), strict=True):
        try:
            if not family.placeholders.by_kind:
                raise UsageError(f"this model reads text alone, and takes no {medium.kind}. Leave it out.")
            found[medium] = _PROBES[medium.modality](medium, options, context)
        except LoadstoneError as error:
            locate(error, medium.where)
            raise
    return found


class _Context(NamedTuple):
    family: Family
    videos: int
    allow_urls: bool
    limits: Limits


def _probe_image(medium: Medium, options: Mapping[str, Any], context: _Context) -> Probed:
    family, _, allow_urls, limits = context
    if not family.placeholders.image:
        raise UsageError(f"this {family.name} model takes no images. Leave it out.")
    if "video_frame" not in options:
        return probe_image(medium.source, page=options.get("tiff_page"), allow_urls=allow_urls, limits=limits)
    video = probe_video(medium.source, allow_urls=allow_urls, limits=limits)
    indices = choose_frames(video, indices=[options["video_frame"]])
    return SampledVideo(video, tuple(indices), 0.0, video.duration, in_memory=False)


def _probe_audio(medium: Medium, options: Mapping[str, Any], context: _Context) -> Recording:
    family, _, allow_urls, limits = context
    if not family.audio:
        raise UsageError(
            f"this {family.name} model takes no audio. {family.audio_refusal or 'Use one that hears.'}"
        )
    given = {name: options.get(name) for name in ("start", "end", "sampling_rate")}
    return probe_audio(
        medium.source, family.audio.sampling_rate, **given, allow_urls=allow_urls, limits=limits
    )


def _probe_video(medium: Medium, options: Mapping[str, Any], context: _Context) -> SampledVideo:
    family, _, allow_urls, limits = context
    if not flag("audio", options.get("audio", False)):
        return _sample_video(medium, options, context)
    if not (family.audio and family.audio.in_video):
        advice = 'give the same file again as {"type": "audio"}' if family.audio else "go without it"
        raise UsageError(
            f'this {family.name} model takes no audio within a video. Take out "audio", and {advice}.'
        )
    if is_frame_list(medium.source):
        raise UsageError('a list of frames has no sound track. Give the video\'s file, or take out "audio".')
    medium = replace(medium, source=resolve_source(medium.source, allow_urls=allow_urls, limits=limits))
    sampled = _sample_video(medium, options, context)
    video, start = sampled.video, sampled.start
    # The sound is that of the time which the frames stand for, and goes on after the last of them.
    is_open = start + sampled.seconds >= video.duration - 0.5 / video.fps and "end" not in options
    span = {"start": start, "end": None if is_open else start + sampled.seconds}
    return replace(sampled, sound=_probe_audio(medium, span, context))


_PROBES: dict[Modality, Callable[[Medium, Mapping[str, Any], _Context], Probed]] = {
    IMAGE: _probe_image,
    VIDEO: _probe_video,
    AUDIO: _probe_audio,
}


def _sample_video(medium: Medium, given: Mapping[str, Any], context: _Context) -> SampledVideo:
    family, videos, allow_urls, limits = context
    source, options = medium.source, dict(given)
    if family.placeholders.videos is None:
        advice = "some of its frames as images" if family.placeholders.image else 'its sound as "audio"'
        raise UsageError(f"this {family.name} model takes no video. Give {advice}.")
    timing, assumed = {}, None
    if is_frame_list(source):
        timing = {name: options.pop(name) for name in ("fps", "times") if name in options}
        assumed = None if timing or isinstance(source, Clip) else family.assumed_fps
    video = probe_video(source, **{"fps": assumed, **timing}, allow_urls=allow_urls, limits=limits)
    if assumed:
        warn(
            f"{medium.where}: the frames have no times, so the model is told that they were taken at "
            f'{assumed:g} a second. Add "fps" or "times" to the part.'
        )
    window = _window(video, options, family)
    indices = _choose(video, window, options, family, videos)
    if isinstance(source, Clip) and not timing:
        whole = len(indices) == video.count and _spreads_over(
            source.indices.tolist(), range(source.source_frames)
        )
        seconds = source.source_frames / source.source_fps if whole else _seconds_between(video, indices)
        return SampledVideo(video, tuple(indices), seconds, source.duration, in_memory=True)
    picked = "indices" in options or "times" in options or options.get("keyframes") or video.given
    if picked and (video.given or not _spreads_over(indices, window)):
        seconds, first = _seconds_between(video, indices), min(indices)
    else:
        seconds, first = _seconds_of(video, window), window.start
    in_memory = video.given and all(hasattr(frame, "shape") for frame in source)
    sampled, start = not picked and "sampler" not in options, video.times[first] if first else 0.0
    return SampledVideo(video, tuple(indices), seconds, video.duration, in_memory, sampled, start)


def _window(video: Video, options: Mapping[str, Any], family: Family) -> range:
    if not video.timed and ("start" in options or "end" in options):
        raise UsageError(f'{video.name}: start and end need the frames\' times. Add "fps" or "times".')
    window = family.frames_between(video, options.get("start"), options.get("end"))
    first, last = options.get("start_frame", 0), options.get("end_frame", video.count)
    window = range(max(window.start, first), min(window.stop, last + 1))
    if not window:
        raise UsageError(
            f"{video.name}: start_frame and end_frame select none of its {video.count:,} frames."
        )
    return window


def _choose(
    video: Video, window: range, options: Mapping[str, Any], family: Family, videos: int
) -> Sequence[int]:
    ways = {name: options[name] for name in ("num_frames", "fps", "indices", "times") if name in options}
    if len(ways) > 1 or "indices" in ways or "times" in ways:
        others = {name: options[name] for name in ("start", "end", "sampler", "keyframes") if name in options}
        checked = choose_frames(video, **ways, **others)
        return (
            family.frames_at(video, ways["times"])
            if "times" in ways and not options.get("keyframes")
            else checked
        )
    if "num_frames" in options:
        count = (min if video.given else family.frame_count)(options["num_frames"], len(window))
        indices = None
    elif video.given:
        count, indices = min(len(window), options.get("max_frames", len(window))), None
    else:
        bounds = options.get("min_frames"), options.get("max_frames")
        if None not in bounds and options["min_frames"] > options["max_frames"]:
            raise UsageError("min_frames is above max_frames. Change one.")
        indices = family.choose_frames(Sampling(window, video.fps, options.get("fps"), *bounds, videos))
        count = len(indices)
    if indices is None or "sampler" in options:
        indices = _sample(video, window, count, options)
    return nearest_keyframes(video, indices, window) if options.get("keyframes") else indices


def _sample(video: Video, window: range, count: int, options: Mapping[str, Any]) -> list[int]:
    """Go through `choose_frames` for its checks, on a video that is only the window."""
    inner = replace(video, times=video.times[window.start : window.stop])
    places = choose_frames(
        inner, num_frames=count, sampler=options.get("sampler", "even"), seed=options.get("seed", 0)
    )
    return [window[place] for place in places]


def _spreads_over(indices: Sequence[int], window: range) -> bool:
    """Whether the frames leave about one of their own steps of the window uncovered, or less."""
    return len(window) - (max(indices) - min(indices) + 1) <= len(window) / len(indices)


def _seconds_of(video: Video, window: range) -> float:
    if len(window) == video.count:
        return video.count / video.fps
    end = video.times[window.stop] if window.stop < video.count else video.duration
    return end - video.times[window.start]


def _seconds_between(video: Video, indices: Sequence[int]) -> float:
    """The frames' average spacing, for each of them."""
    span = video.times[max(indices)] - video.times[min(indices)]
    return len(indices) * (span / (len(indices) - 1) if span else 1 / video.fps)
