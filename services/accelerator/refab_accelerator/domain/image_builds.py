"""Has images built from their sources when jobs need them, and caches the results."""

import hashlib
import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Annotated, Literal

from refab_accelerator.domain.build_tools import BuildTools, RecordNodeLabels, Versions, selectors_for
from refab_accelerator.domain.catalogue import Catalogue
from refab_accelerator.domain.fleet import Fleet
from refab_common.contracts import image_builds as contracts
from refab_common.contracts.base import Notice, Reason
from refab_common.contracts.image_builds import ImageBuildStatus, ImageSource
from refab_common.contracts.jobs import Attempt, JobSpec, Shape, State
from refab_common.contracts.resources import Image
from refab_common.contracts.sensitive import Sensitive
from refab_common.core import Core, Records, handles
from refab_common.errors import NotFound, Refused

UNUSED_RESULTS_KEPT = 16
"""How many results of earlier sources stay in the cache, so that going back to one needs no new build."""

FIELDS_FROM_THE_FILE = ("file", "format", "uuid", "part", "interface_uuid")


@dataclass(slots=True)
class ImageBuild:
    """One build of one set of sources with one set of tools. Once it has ended, it is an entry of the cache."""

    id: str
    image: Image
    """The image as its source describes it. Once it is built, it has its file too."""
    fingerprint: str
    """A hash of the image's sources and of the command that builds them."""
    tools: Versions
    used_at: float
    state: Literal["running", "collecting", "built", "failed"] = "running"
    """While it is `collecting`, its job has ended and the job's output or log is being read."""
    job: str | None = None
    job_state: State = "pending"
    attempt: Attempt | None = None
    reason: Reason | None = None
    """Why its job is held or did not succeed. Once it has failed, this is the whole explanation for users."""

    @property
    def is_waiting(self) -> bool:
        """Whether its job is queued or held, so that replacing the job would lose no work."""
        return self.state == "running" and self.job_state != "running"


@dataclass(frozen=True, slots=True)
class CollectImageBuild:
    """The effect that stores a successful job's output as an image, or reads the error from a failed job's log."""

    build: str
    image: Image
    job: str
    attempt: Attempt
    succeeded: bool


class ImageBuildCollected(Notice, wire_type="image-build-collected"):
    """The result of `CollectImageBuild`: the image with its file, or else the error if one was found."""

    build: str
    image: Image | None = None
    error: Annotated[str | None, Sensitive.MESSAGE] = None


class ImageBuilds:
    """The images that have sources, and their builds. It alone changes either.

    A build is stored under a hash of its sources, its command and its tools' versions, and at most one exists for each
    hash. It is recorded in the same commit as the event that asks the scheduler for its job, and the scheduler applies
    each event once. That is why a crash neither loses nor doubles a build.
    """

    def __init__(self, core: Core, catalogue: Catalogue, fleet: Fleet, add_image: Callable[[Image], None]) -> None:
        self._core = core
        self._catalogue = catalogue
        self._fleet = fleet
        self._add_image = add_image
        self.tools = BuildTools(core)
        self.sources = Records(core, "image-sources", ImageSource)
        self._builds = Records(core, "image-builds", ImageBuild)
        self._counters = Records(core, "image-build-counters", int)

    @handles
    def record_node_labels(self, notice: RecordNodeLabels) -> None:
        self.tools.start_recording(notice.has_missed_nodes)

    # Operators

    @handles
    def add_source(self, command: contracts.AddImageSource) -> Image:
        source, name = command.source, command.source.image.name
        known = self.sources.get(name)
        self.tools.start_recording()  # Simulations and earlier exports have no `RecordNodeLabels`.
        if source != known:
            self.sources.put(name, source)
            self._forget_failures(source)  # The change may be the cure, such as more memory.
            if not known or (known.fingerprint, known.image) != (source.fingerprint, source.image):
                self._catalogue.shared.drop(name)
                self._core.emit(contracts.ImageSourceAdded(image=source.image))
            if known and known.spec != source.spec:
                self._replace_waiting_build(source)
            self._use_cached_result(source)
        return self._catalogue.shared.get(name, source.image)

    @handles
    def build_image(self, command: contracts.BuildImage) -> ImageBuildStatus:
        if not (source := self.sources.get(command.image)):
            if command.image in self._catalogue.shared:
                raise Refused(f"the image {command.image} has no sources, so there is nothing to build")
            raise NotFound(f"the catalogue has no image {command.image}; `refab images list` shows what it has")
        if not (self.tools.versions_for(source) or command.image in self._catalogue.shared):
            raise Refused(self._lack_of_tools(source).message)
        self._forget_failures(source)
        self._start_if_missing(source)
        return self.status(source)

    def _builds_of(self, source: ImageSource) -> dict[str, ImageBuild]:
        """Returns the builds of these sources with any tools, by key."""
        return {key: build for key, build in sorted(self._builds.items()) if build.fingerprint == source.fingerprint}

    def _forget_failures(self, source: ImageSource) -> None:
        for key, build in self._builds_of(source).items():
            if build.state == "failed":
                self._builds.drop(key)

    def _replace_waiting_build(self, source: ImageSource) -> None:
        """Restarts a queued build, whose job has the earlier resources and may ask for more than any node has."""
        for key, build in self._builds_of(source).items():
            if build.is_waiting and build.image.name == source.image.name:
                self._cancel(key)

    # Deciding what to build

    def review(self, needs_of_waiting_jobs: Iterable[Shape], reserved_images: Iterable[str]) -> None:
        """Cancels the builds that are no longer needed, and starts those that waiting jobs and reservations need."""
        if not (self.sources or self._builds):
            return
        self._drop_unneeded_builds()
        for source in self.sources.values():
            self._use_cached_result(source)
        for needs in needs_of_waiting_jobs:
            for source in self._sources_for(needs):
                self._start_if_missing(source)
        for name in reserved_images:
            if name in self.sources and name not in self._catalogue.shared:
                self._start_if_missing(self.sources[name])

    def _drop_unneeded_builds(self) -> None:
        unused_results = []
        for key, build in sorted(self._builds.items()):
            if self._is_needed(build):
                continue
            if build.state in ("built", "failed"):
                unused_results.append((build.used_at, key))
            elif build.state == "running":
                self._cancel(key)
        for _, key in sorted(unused_results, reverse=True)[UNUSED_RESULTS_KEPT:]:
            self._builds.drop(key)

    def _cancel(self, key: str) -> None:
        """Cancels a build. If the image still has the same sources, another build takes its place."""
        build = self._builds[key]
        self._builds.drop(key)
        self._core.emit(contracts.ImageBuildCancelRequested(build=build.id, image=build.image))
        source = self.sources.get(build.image.name)
        if source and source.fingerprint == build.fingerprint:
            self._start_if_missing(source)

    def _is_needed(self, build: ImageBuild) -> bool:
        """Says whether a build still matches some image's sources and some node's tools.

        While no node has the tools at all, a build waits for them to come back. A queued job is given up if no node
        with its versions can take it, but one with other versions can.
        """
        is_queued = build.state == "running" and build.job_state == "pending"
        versions_for = self.tools.usable_versions_for if is_queued else self.tools.versions_for
        sources = [source for source in self.sources.values() if source.fingerprint == build.fingerprint]
        return any(build.tools in (versions_for(source) or [build.tools]) for source in sources)

    def _sources_for(self, needs: Shape) -> list[ImageSource]:
        """Returns the images to build for a job: for each function, one for each type of device that could serve it."""
        if needs.image:
            return [self.sources[needs.image.key]] if needs.image.key in self.sources else []
        chosen: list[ImageSource] = []
        for function, count in needs.functions.items():
            offering = [source for _, source in sorted(self.sources.items()) if function in source.image.functions]
            usable = [source for source in offering if self._fleet.accepting(source.image)]
            loadable = [image for image in self._catalogue.shared.values() if function in image.functions]
            # Without any device for it, one image is still built, since a pool may then start a node for it.
            candidates = usable or ([] if loadable else offering)
            best_by_type: dict[str, ImageSource] = {}
            for source in sorted(candidates, key=lambda source: self._rank(source, function, count)):
                best_by_type.setdefault(source.image.type if usable else "", source)
            files = [image for image in loadable if image.name not in self.sources]
            for source in best_by_type.values():
                offered = min(count, source.image.functions[function])
                if not any(file.type == source.image.type and file.functions[function] >= offered for file in files):
                    chosen.append(source)
        return chosen

    def _rank(self, source: ImageSource, function: str, count: int) -> tuple[bool, ...]:
        """Orders images that offer the same function. The best is usable, has enough instances, and is ready first."""
        is_built = source.image.name in self._catalogue.shared
        build = self._best_build(source)
        lacks_tools = not (is_built or build or self.tools.versions_for(source))
        has_failed = not is_built and build is not None and build.state == "failed"
        return lacks_tools, has_failed, source.image.functions[function] < count, not is_built, not build

    def _best_build(self, source: ImageSource) -> ImageBuild | None:
        """Returns the best build with tools that some node has now. If no node has the tools, any build will do."""
        available = self.tools.versions_for(source)
        builds = [build for build in self._builds_of(source).values() if not available or build.tools in available]
        current = self._catalogue.shared.get(source.image.name, source.image).file

        def rank(build: ImageBuild) -> tuple[bool, bool, bool]:
            return build.state != "built", build.state == "failed", build.image.file != current

        return min(builds, key=rank, default=None)

    def _start_if_missing(self, source: ImageSource) -> None:
        if self._best_build(source) or not (usable := self.tools.usable_versions_for(source)):
            return
        tools = usable[0]
        number = self._counters.put("last", self._counters.get("last", 0) + 1)
        key = hashlib.sha256(json.dumps([source.fingerprint, tools], sort_keys=True).encode()).hexdigest()
        build = self._builds.put(key, ImageBuild(f"b{number}", source.image, source.fingerprint, tools, self._core.now))
        require = (*source.spec.require, *selectors_for(tools))
        request = contracts.ImageBuildRequested(
            build=build.id,
            image=source.image,
            recipe=source.recipe,
            tools=tools,
            spec=JobSpec.model_validate(dict(source.spec, require=require)),
            owner=source.owner,
            unix_user=source.unix_user,
            namespace=source.namespace,
        )
        self._core.emit(request)

    def _use_cached_result(self, source: ImageSource) -> None:
        build = self._best_build(source)
        if not build or build.state != "built":
            return
        image = source.image.model_copy(update={name: getattr(build.image, name) for name in FIELDS_FROM_THE_FILE})
        if image != self._catalogue.shared.get(image.name):
            self._changing(build.id)
            self._add_image(image)

    # Following a build

    def _changing(self, build_id: str) -> ImageBuild | None:
        """Returns a build and adds it to the commit, so that the caller may change it.

        Returns None if it was cancelled.
        """
        for key, build in self._builds.items():
            if build.id == build_id:
                build.used_at = self._core.now
                return self._builds.put(key, build)
        return None

    @handles
    def job_changed(self, event: contracts.ImageBuildJobChanged) -> None:
        build = self._changing(event.build)
        if not build or build.state != "running":
            return
        build.job = event.job
        build.job_state = event.state
        build.reason = event.reason
        build.attempt = event.attempt
        if event.attempt and event.state in ("succeeded", "failed"):
            build.state = "collecting"
            self._collect(build)
        elif event.state in ("failed", "cancelled"):
            self._fail(build, None)

    def _collect(self, build: ImageBuild) -> None:
        if build.state == "collecting" and build.job and build.attempt:
            effect = CollectImageBuild(build.id, build.image, build.job, build.attempt, succeeded=not build.reason)
            self._core.out.effects.append(effect)

    def repeat_effects(self) -> None:
        """After a restart, the results that were being collected are collected again."""
        for build in self._builds.values():
            self._collect(build)

    @handles
    def collected(self, notice: ImageBuildCollected) -> None:
        build = self._changing(notice.build)
        if not build or build.state != "collecting" or not build.job:
            return
        if not notice.image:
            self._fail(build, notice.error)
            return
        build.state = "built"
        build.image = notice.image
        self._core.emit(contracts.ImageBuilt(build=build.id, image=build.image, job=build.job, tools=build.tools))

    def _fail(self, build: ImageBuild, error: str | None) -> None:
        job = f"job {build.job}" if build.job else "its job was refused"
        outcome = f"{job}: {build.reason.message}" if build.reason else job
        message = f"the build of image {build.image.name} failed ({outcome})" + (f":\n{error}" if error else "")
        build.state = "failed"
        build.reason = Reason(code=contracts.BUILD_FAILED, message=message)
        failure = contracts.ImageBuildFailed(build=build.id, image=build.image, job=build.job, reason=build.reason)
        self._core.emit(failure)

    # Queries

    def files(self) -> set[str | None]:
        return {build.image.file for build in self._builds.values()}

    def status(self, source: ImageSource) -> ImageBuildStatus:
        name = source.image.name
        build = self._best_build(source)
        if build:
            state, reason = _progress(name, build)
        else:
            state = "built" if name in self._catalogue.shared else "not-built"
            reason = None if self.tools.versions_for(source) else self._lack_of_tools(source)
        return ImageBuildStatus(
            image=name,
            recipe=source.recipe,
            sources=source.spec.stored_inputs or "",
            state=state,
            job=build.job if build else None,
            tools=build.tools if build else {},
            reason=reason,
            admission_notes=source.spec.admission_notes,
        )

    def explain(self, needs: Shape) -> Reason | None:
        """Says why an image that the job needs is not built yet. Returns None if the job waits for no image build."""
        unbuilt = (source for source in self._sources_for(needs) if source.image.name not in self._catalogue.shared)
        return next(filter(None, (self.status(source).reason for source in unbuilt)), None)

    def _lack_of_tools(self, source: ImageSource) -> Reason:
        message = f"no node has the tools to build image {source.image.name}; {self.tools.advice_for(source)}"
        return Reason(code=contracts.NO_BUILD_TOOLS, message=message)


def _progress(name: str, build: ImageBuild) -> tuple[contracts.BuildState, Reason | None]:
    if build.state == "built" or build.state == "failed":
        return build.state, build.reason
    if build.job_state == "held":
        message = f"job {build.job}, which builds image {name}, is held; `refab why {build.job}` says why"
        return "held", Reason(code=contracts.BUILDING, message=message)
    builder = f"job {build.job}" if build.job else "a job that is being submitted"
    message = f"image {name} is being built by {builder}"
    if build.job and build.is_waiting:
        message += f", which is still queued; `refab why {build.job}` says why"
    return "building", Reason(code=contracts.BUILDING, message=message)
