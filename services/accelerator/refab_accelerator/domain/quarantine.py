"""Tells a bad region from a bad image, and keeps what operators have said of regions."""

from refab_accelerator.domain.fleet import Fleet, FleetRegion
from refab_accelerator.domain.records import LoadFailure, Mark, Sentence
from refab_common.contracts import events
from refab_common.contracts.base import Reason
from refab_common.contracts.resources import Image, RegionId
from refab_common.core import Core, Records
from refab_common.units import format_duration

LONGEST_PAUSE_SECONDS = 60.0
MOST_DOUBLINGS = 4
HOPELESS_ROUNDS = 4
"""After so many failures, an image that has never loaded is taken to be bad, though no region was shown to work."""


class Quarantine:
    def __init__(self, core: Core, fleet: Fleet, seconds: float) -> None:
        self._core, self._fleet, self._seconds = core, fleet, seconds
        self.failures = Records(core, "load-setbacks", LoadFailure)
        self._marks = Records(core, "marks", Mark)
        self._regions = Records(core, "region-sentences", Sentence)
        self._images = Records(core, "image-sentences", Sentence)
        self._proven = Records(core, "proven-images", bool)

    def failure(self, region: FleetRegion, image: Image) -> LoadFailure | None:
        return self.failures.get(f"{region.name} {image.key}") if self.failures else None

    def of_image(self, key: str) -> Reason | None:
        return self._images[key].reason if key in self._images else None

    def barred(self, region: str) -> Reason | None:
        quarantined = self._regions[region].reason if region in self._regions else None
        return quarantined or (self._marks[region].drained if region in self._marks else None)

    def is_pinned(self, region: str) -> bool:
        return region in self._marks and self._marks[region].pinned

    # Evidence

    def loaded(self, region: FleetRegion, image: Image) -> None:
        self.failures.drop(f"{region.name} {image.key}")
        if image.key not in self._proven:
            self._proven.put(image.key, True)
        for sentences, key in ((self._regions, region.name), (self._images, image.key)):
            if key in sentences and not sentences[key].reason:
                sentences.drop(key)
        for key, failure in self.failures.items():
            if failure.region == region.id:
                self.failures.put(key, failure).standing = "region-works"
            elif failure.image == image.key and failure.standing == "open":
                self._bar_region(failure.region, f"{image.name} fails there, but loads on {region.id}: {failure.error}")

    def failed(self, region: FleetRegion, image: Image | None, error: str, blames_image: bool) -> None:
        """A load has failed for good: it was retried, or the driver knows that this would not help."""
        if image is None:
            self._bar_region(region.id, f"it could not be reset: {error}")
            return
        key, trusted = f"{region.name} {image.key}", not image.owner or image.key in self._proven
        failure = self.failures.put(key, self.failures.get(key) or LoadFailure(region.id, image.key, trusted))
        region_works = failure.standing == "region-works"
        failure.rounds, failure.error, failure.standing = failure.rounds + 1, error, "open"
        failure.retry_at = self._core.now + min(2 ** min(failure.rounds - 1, 10), LONGEST_PAUSE_SECONDS)
        here = [s for s in self.failures.values() if s.region == region.id and s.trusted and s.standing == "open"]
        if blames_image:
            self._bar_image(image, f"the driver rejects it: {error}")
        elif len(here) > 1:
            self._bar_region(region.id, f"several images fail there; the last was {image.name}: {error}")
        elif region_works:
            self._bar_image(image, f"it fails on {region.id}, which takes other images: {error}")
        elif regions := self._regions_against(image):
            self._bar_image(image, f"it fails on {' and '.join(regions)}: {error}")

    def _regions_against(self, image: Image) -> list[str]:
        """The regions where it fails, if they are enough to blame it."""
        against = [s for s in self.failures.values() if s.image == image.key and s.standing != "judged"]
        regions = [str(failure.region) for failure in against]
        if sum(region in self._fleet.timings for region in regions) > 1:
            return regions
        hopeless = image.key not in self._proven and sum(failure.rounds for failure in against) >= HOPELESS_ROUNDS
        candidates = [region for region in self._fleet.accepting(image) if not self.barred(region.name)]
        return regions if hopeless and len(regions) >= min(2, len(candidates)) else []

    # Sentences

    def _sentence(self, earlier: Sentence | None, subject: str, why: str, region: RegionId | None) -> Sentence:
        count = earlier.count if earlier else 0
        seconds = self._seconds * 2 ** min(count, MOST_DOUBLINGS)
        message = f"{subject} is quarantined for {format_duration(seconds)}, because {why}"
        code = "quarantined" if region else "image-quarantined"
        return Sentence(Reason(code=code, message=message), self._core.now + seconds, count + 1, region)

    def _bar_region(self, where: RegionId, why: str) -> None:
        self._regions.put(str(where), self._sentence(self._regions.get(str(where)), str(where), why, where))
        self.announce(where)
        for key, failure in self.failures.items():
            if failure.region == where:
                self.failures.put(key, failure).standing = "judged"

    def _bar_image(self, image: Image, why: str) -> None:
        sentence = self._sentence(self._images.get(image.key), f"the image {image.name}", why, None)
        self._core.emit(events.ImageQuarantined(image=image.key, reason=self._images.put(image.key, sentence).reason))
        for key, failure in self.failures.items():
            if failure.image == image.key:
                self.failures.put(key, failure).standing = "judged"

    def next_release(self) -> float:
        sentences = (*self._regions.values(), *self._images.values())
        return min((sentence.until for sentence in sentences if sentence.reason), default=float("inf"))

    def release_due(self) -> None:
        """The blame may have been wrong, or the fault mended, so everything gets another try."""
        for sentences in (self._regions, self._images):
            for key, sentence in sentences.items():
                if sentence.reason and sentence.until <= self._core.now:
                    sentences.put(key, sentence).reason = None
                    if sentence.region:
                        self.announce(sentence.region)
                    else:
                        self._core.emit(events.ImageQuarantined(image=key, reason=None))

    # Operators

    def pardon_image(self, key: str) -> None:
        if (sentence := self._images.drop(key)) and sentence.reason:
            self._core.emit(events.ImageQuarantined(image=key, reason=None))
        self._proven.drop(key)
        for pair in [pair for pair, failure in self.failures.items() if failure.image == key]:
            self.failures.drop(pair)

    def mark(self, where: RegionId, action: str, user: str) -> None:
        mark = self._marks.put(str(where), self._marks.get(str(where)) or Mark(where))
        if action in ("pin", "unpin"):
            mark.pinned = action == "pin"
        elif action == "drain":
            mark.drained = Reason(code="drained", message=f"{where} was drained by {user}")
        else:
            mark.drained = None
            self._regions.drop(str(where))
            for pair in [pair for pair, failure in self.failures.items() if failure.region == where]:
                self.failures.drop(pair)
        self.announce(where)

    def announce(self, where: RegionId) -> None:
        self._core.emit(
            events.RegionMarked(region=where, barred=self.barred(str(where)), pinned=self.is_pinned(str(where)))
        )
