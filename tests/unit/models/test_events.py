import tempfile
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from airflow_tfsub.models.metrics import read_metrics
from airflow_tfsub.remote.fs.local import FileStore

# Tags that begin alike, that end as the next field begins, and whose sizes take one byte or two.
TAGS = st.sampled_from(["loss", "lossB", "los", "é", "x" * 110, "x" * 127, "x" * 300])
VALUES = st.tuples(TAGS, st.integers(0, 1000), st.sampled_from(["simple", "tensor", "histogram"]))
EVENTS = st.lists(st.tuples(st.sampled_from([0, 1, 200, 1 << 40, -1]), st.lists(VALUES, max_size=2)), max_size=25)


@given(EVENTS)
def test_each_tags_last_value_is_found_among_events_of_any_shape(events):
    expected, named = {}, set()
    with tempfile.TemporaryDirectory() as folder, Path(folder, "events.out.tfevents.1").open("wb") as file:
        for time, (step, values) in enumerate(events, 1):
            event = Event(wall_time=time, step=step)
            for tag, number, form in values:
                tag = f"h{tag}" if form == "histogram" else tag
                value = event.summary.value.add(tag=tag)
                if form == "simple":
                    value.simple_value = number
                else:
                    value.tensor.float_val.append(number)
                # Only a tag's first event names its plugin.
                if tag not in named:
                    value.metadata.plugin_data.plugin_name = "histograms" if form == "histogram" else "scalars"
                named.add(tag)
                expected |= {} if form == "histogram" else {tag: number}
            RecordWriter(file).write(event.SerializeToString())
        file.flush()
        assert read_metrics(FileStore(), folder) == expected
