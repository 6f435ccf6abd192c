"""Whatever one field, annotation or flag says, it is understood or refused by its name."""

import datetime
import json

import msgspec
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from tests.parsers import models
from tests.support.builders import container, pod
from tests.support.planning import as_pod
from vgpu_api import autoscaling, mig, names, resizes
from vgpu_api.errors import InvalidError
from vgpu_api.k8s import duration, timestamp
from vgpu_api.vgpureservations import VGPUReservation
from vgpu_operator.core.model.pods import GangTopology
from vgpu_operator.parsing import declarations, keys, reservations, topologies
from vgpu_operator.parsing.dialects import options

KOORDINATORS = "gang.scheduling.koordinator.sh/network-topology-spec"
YEAR_S = 8760 * 3600


def strung(*pieces):
    """Texts that come close to being right."""
    return st.lists(st.sampled_from(pieces) | models.words, max_size=6).map("".join)


def outcome(read, *arguments, naming):
    """Returns None for a refusal, which must name its subject, and must not repeat a long text."""
    try:
        return read(*arguments)
    except InvalidError as error:
        message = str(error)
    assert naming in message
    assert len(message) < 600
    return None


def annotated(annotations, **more):
    return as_pod(
        pod("p", container(memory=1), container("b", cores=1), annotations=annotations, **more)
    )


@given(st.integers(0, YEAR_S))
def test_a_duration_is_read_as_it_was_written(seconds):
    assert duration.seconds(duration.text(seconds), "f") == seconds


@given(strung("1", "0", ".", "9" * 20, "h", "m", "s", "ms", "µs", "-") | models.numbers)
def test_any_duration_is_a_year_at_most_or_is_refused(value):
    assert 0 <= (outcome(duration.seconds, value, "idleAfter", naming="idleAfter") or 0) <= YEAR_S


@given(st.dictionaries(st.sampled_from(["main", "b"]), st.integers(1, 2**20)))
def test_sizes_are_read_as_they_were_written(sizes):
    assert resizes.wanted_by(annotated({names.RESIZE: resizes.encode(sizes)})) == sizes


@given(strung("main", "main=", "b=", "=", ",", " ", "Gi", "Mi", "cores"))
def test_any_resize_gives_sizes_to_its_own_containers_or_is_refused(text):
    sizes = outcome(resizes.wanted_by, annotated({names.RESIZE: text}), naming="; ") or {}
    assert sizes.keys() <= {"main", "b"}
    assert all(0 < mib < 2**31 for mib in sizes.values())


@given(strung("1g", "1c.", ".", "10gb", "GB", "+me", "-me", "any", " "))
def test_any_mig_profile_has_one_spelling_or_is_refused(text):
    read = outcome(keys.instances, annotated({names.MIG: text}), naming=names.MIG)
    assert read in (None, "", mig.ANY, mig.NONE) or mig.profile_in(read) == read


@given(strung("h100", "H", "-", ".", " ", ",", "ß"))
def test_any_pool_is_a_label_value_or_is_refused(text):
    if rules := outcome(keys.gpu_rules, annotated({names.POOL: text}), naming=names.POOL):
        assert rules.pool == text.strip().casefold()
        assert rules.pool.isascii()
        assert len(rules.pool) <= 63


@given(*[st.sampled_from(["", "rack", "example.com/Row_1"])] * 2)
def test_a_topology_is_read_as_it_was_written(required, preferred):
    topology = GangTopology(required=required, preferred=preferred)
    read = topologies.of_levels(topologies.in_keys(topologies.in_our_words(topology)))
    assert read == (topology if required or preferred else None)


gatherings = models.documents(topologies._Gathering, "MustGather", "PreferGather", "rack")
sizes = [names.GANG_MIN, "scheduling.volcano.sh/group-min-member"]


@given(
    st.dictionaries(
        st.sampled_from([*sorted(topologies.KEYS), *sizes]),
        strung("rack", "example.com", "/", "2") | gatherings.map(json.dumps),
        max_size=3,
    )
)
@example({names.GANG_MIN: models.LONG})
def test_any_gang_is_read_or_refused_and_a_bound_pod_of_it_is_always_read(annotations):
    source = annotated({names.GANG_MIN: "2"} | annotations, labels={names.GANG: "g"})
    bound = declarations.membership_of(source, strict=False)
    assert outcome(declarations.membership_of, source, naming="; ") in (None, bound)
    assert bound.gang == "default/g"


times = st.datetimes(timezones=st.sampled_from([datetime.UTC, datetime.timezone.min, None]))
times = times.map(datetime.datetime.isoformat) | strung("2027-03-05", "T", "09:00:00", "Z", "+24")


@given(models.documents(VGPUReservation, start=times, end=times))
@example(
    {"spec": {"gpus": 1, "start": "0001-01-01T00:00:00Z", "end": "9999-12-31T23:59:59.999999Z"}}
)
def test_any_reservation_has_times_that_can_be_shown_or_says_what_is_wrong(document):
    read = reservations.reservation(msgspec.convert(document, VGPUReservation))
    if read.problem:
        assert read.problem.startswith(("spec.start is", "spec.end is", "It needs"))
    else:
        assert read.gpus > 0
        assert timestamp.text(read.start).endswith("Z")
        assert timestamp.text(read.end).endswith("Z")


templates = st.builds(
    autoscaling.NodeTemplate,
    name=st.builds(autoscaling.name_for, st.text(), st.integers(1, 64), st.text()),
    model=st.text(st.characters(max_codepoint=0xD7FF)),
    gpus=st.integers(1, 64),
    memory_mib=st.integers(1, 2**20),
)


@given(templates)
def test_a_node_template_is_read_as_it_was_written(template):
    settings = autoscaling.Autoscaling(node_templates=(template,))
    assert autoscaling.parse(json.dumps(msgspec.to_builtins(settings))) == settings


PIECES = "nodeTemplates: ", "[", "{", "- ", "&a ", "*a", "x", "!!int ", "!!bool ", "!!timestamp "
yaml_texts = st.lists(st.sampled_from(PIECES), max_size=6).map("".join)


@given(models.documents(autoscaling.Autoscaling, "a").map(json.dumps) | yaml_texts)
def test_any_autoscaling_has_templates_with_room_or_is_refused(text):
    if settings := outcome(autoscaling.parse, text, naming="--autoscaling"):
        assert all(each.capacity[names.GPU] != "0" for each in settings.node_templates)


@pytest.mark.parametrize("read", [autoscaling.parse, options.parse])
@pytest.mark.parametrize("text", ["!!int ''", "!!bool x", "!!timestamp x", "- " * 2000])
def test_a_flag_that_breaks_the_yaml_library_is_refused_in_words(read, text):
    with pytest.raises(InvalidError):
        read(text)


@pytest.mark.parametrize(
    ("read", "limit"),
    [
        (lambda: duration.seconds("1ns" * 10**6, "f"), "8760h"),
        (lambda: resizes.wanted_by(annotated({names.RESIZE: "," * 8193})), "8192 characters"),
        (lambda: list(topologies.in_keys({KOORDINATORS: f"{{{' ' * 4095}}}"})), "4096 characters"),
    ],
    ids=["a duration", "a resize", "Koordinator's topology"],
)
def test_a_text_past_its_limit_is_refused_with_the_limit(read, limit):
    with pytest.raises(InvalidError, match=limit):
        read()
