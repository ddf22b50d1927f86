"""Tests the charts and tables of `plot`."""

import csv
import io
import itertools
import json
import shlex
import subprocess

import pytest
from helpers import make_run, python
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.text import Text

from trainspeed.features.plot.charts import bars, canvas, history
from trainspeed.results import labels
from trainspeed.results.groups import group_comparable_runs
from trainspeed.results.store import Store

HOSTILE = "=cmd|' $x^$ <b>[/red]\\ & 50%_{}\x1b[31m"


@pytest.fixture
def drawn(monkeypatch):
    """Returns a list that collects the figures that commands save."""
    figures = []
    original_save = canvas.Chart.save

    def save(chart, path):
        figures.append(chart.figure)
        original_save(chart, path)

    monkeypatch.setattr(canvas.Chart, "save", save)
    return figures


@pytest.fixture
def own_runs():
    runs = [
        make_run(
            0.1 * (1 + day / 200),
            created_at=f"2026-03-{day + 1:02d}T10:00:00Z",
            label=f"commit{day}",
        )
        for day in range(30)
    ]
    runs += [
        make_run(0.02 + b / 700, batch_size=b, peak_memory_bytes=b * 2**26)
        for b in (8, 16, 32, 128, 130)
    ]
    runs += [make_run(0.2, device=HOSTILE, label=HOSTILE), make_run(0.3, model=HOSTILE)]
    with Store().importing() as db:
        Store().put(db, runs)
    return runs


def assert_legible(figure):
    """Asserts that every text lies inside the figure, and that no two texts overlap."""
    drawn_texts = {}
    original_draw = Text.draw

    def draw(text, renderer):
        drawn_texts[id(text)] = text
        original_draw(text, renderer)

    with canvas.styled():
        renderer = FigureCanvasAgg(figure).get_renderer()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Text, "draw", draw)
            figure.draw(renderer)
        texts = [text for text in drawn_texts.values() if text.get_visible() and text.get_text()]
        boxes = [(text, Text.get_window_extent(text, renderer).padded(-1)) for text in texts]
    for text, box in boxes:
        assert figure.bbox.contains(box.x0, box.y0) and figure.bbox.contains(box.x1, box.y1), text
    for (a, box_a), (b, box_b) in itertools.combinations(boxes, 2):
        # The bounding boxes of slanted tick labels overlap even if their letters do not.
        are_slanted = 0 < a.get_rotation() == b.get_rotation() < 90
        assert not box_a.overlaps(box_b) or are_slanted, (a, b)


@pytest.mark.parametrize(
    "arguments",
    [
        "--compare",
        "--compare --all",
        "--compare -m resnet50,vgg1* --baseline P40",
        "--compare --device P40",
        "--batch",
        "--scaling",
        "--relative",
    ],
)
@pytest.mark.slow
def test_charts_of_the_shipped_results(cli, shipped, drawn, tmp_path, arguments):
    result = cli("plot", "--db", shipped, *arguments.split())
    name = arguments.split()[0][2:] + ".png"
    assert result.status == 0 and f"Wrote {name}" in result.out and "ResNet" in result.out
    assert (tmp_path / name).read_bytes().startswith(b"\x89PNG")
    assert_legible(drawn[0])


@pytest.mark.parametrize(
    ("arguments", "magic", "expected"),
    [
        ("--compare --out a.svg", b"<?xml", "=cmd|' $x^$ <b>[/red]"),
        ("--batch --out a.pdf", b"%PDF", "8.00 GiB"),
        (
            "--history --out a.png",
            b"\x89PNG",
            "over 30 runs, throughput changed by -11.0% from the first 5 runs to the last 5",
        ),
        ("--run ID --out a.PNG", b"\x89PNG", "100.0"),
    ],
)
@pytest.mark.slow
def test_charts_of_own_runs(cli, own_runs, drawn, tmp_path, arguments, magic, expected):
    result = cli("plot", *arguments.replace("ID", own_runs[0].id[:8]).split())
    assert expected in result.out and "\x1b" not in result.out
    assert (tmp_path / arguments.split()[-1]).read_bytes().startswith(magic)
    assert_legible(drawn[0])


def test_compare_puts_only_matching_configurations_in_one_panel(cli, drawn):
    runs = [make_run(0.1), make_run(0.2), make_run(0.4), make_run(0.2, device="B", batch_size=32)]
    runs += [
        make_run(0.01, device="C", precision="bf16"),
        make_run(0.01, device="D", flags=("implausible",)),
    ]
    for run in runs:
        Store().save(run)
    out = cli("plot", "--compare", "--baseline", "test card").out
    (axes,) = drawn[0].axes
    assert [label.get_text() for label in axes.get_yticklabels()] == [
        "Test Card, batch 64",
        "B, batch 32",
    ]
    assert [bar.get_width() for bar in axes.patches] == [1, 0.5]
    assert "160 to 640" in out and "Left out 1 case" in out
    assert "1 faster than the GPU's specs allow" in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-m ResNet19", "Available: ResNeSt101"),
        ("-m ResNet34 --device 9090", "Tesla P40"),
        ("-b 7", "Available: 1, 2, 4"),
        ("-m VGG13BN --device P40", "1 faster than the GPU's specs allow"),
        ("--baseline RTX", "matches several devices"),
        ("--history --source published", "two dated runs"),
        ("--scaling -m AlexNet", "ran on several devices"),
        ("--run zzz", "No run has the id"),
        ("--out chart.bmp", ".png, .svg, .pdf"),
        ("--table csv --out results.db", "must name a file"),
        ("--html shipped.db", "is a file"),
        ("--batch --table md", "no table"),
    ],
)
def test_an_empty_or_contradictory_request_says_why(cli, shipped, arguments, message):
    result = cli("plot", "--db", shipped, *arguments.split())
    assert result.status == 2 and message in result.error


def test_an_exact_device_name_does_not_match_longer_names(cli, shipped):
    rows = cli("plot", "--db", shipped, "--device", "GeForce GTX 1080", "--json").rows
    assert {row["device"] for row in rows} == {"NVIDIA GeForce GTX 1080"}


def test_aggregated_and_raw_tables(cli, shipped):
    options = ["--db", shipped, *shlex.split("-m resnet50 --device P40 -s 224 -b 64 --table json")]
    (aggregated,) = json.loads(cli("plot", *options).out)
    raw = json.loads(cli("plot", *options, "--raw").out)
    assert sorted(row["step_time_s"] for row in raw) == [0.3815, 0.3838]
    assert (aggregated["runs"], aggregated["throughput_min"], aggregated["id"]) == (
        2,
        64 / 0.3838,
        None,
    )
    assert aggregated["step_time_s"] == pytest.approx(0.38265) and raw[0].keys() < aggregated.keys()


def test_the_legacy_table_has_the_old_units_and_imports_as_the_same_runs(cli, shipped):
    out = cli("plot", "--db", shipped, "--legacy", "--raw", "--source", "published").out
    assert "| ResNet50 | 2 X Tesla P40 | 22.4385 | 224 | 3950.9077 | 128 | 0.4540 | 0.14 |" in out
    assert len(out.splitlines()) == 124
    cli("plot", "--db", shipped, "--legacy", "--raw", "--source", "published", "--out", "old.csv")
    assert "0 new, 122 already stored" in cli("import", "old.csv", "--db", shipped).out


def test_names_stay_text_in_every_table(cli, own_runs):
    def table(kind):
        return cli("plot", "--table", kind, "--raw", "--device", HOSTILE).out

    (row,) = csv.DictReader(io.StringIO(table("csv")))
    assert row["label"] == row["device"] == f"'{HOSTILE}"
    assert r"=cmd\|' \$x^\$ &lt;b&gt;\[/red\]\\ &amp; 50%\_{} \[31m" in table("md")
    assert (
        r"\$x\textasciicircum{}\$ \textless{}b\textgreater{}{[}/red]\textbackslash{} \& 50\%\_\{\}"
        in table("latex")
    )
    assert json.loads(table("json"))[0]["label"] == HOSTILE
    assert all(
        path.name.replace("-", "").replace("_", "")[:-5].isalnum()
        for path in Store().folder.iterdir()
    )


def test_plot_import_and_validate_never_load_torch(shipped):
    code = (
        "from trainspeed.cli import main\n"
        "main(['plot', '--db', sys.argv[1]])\n"
        "main(['import', sys.argv[1]])\n"
        "main(['validate'])\n"
        "sys.exit('torch' in sys.modules)"
    )
    assert python(code, shipped, stdout=subprocess.DEVNULL).wait() == 0


def test_a_filtered_compare_leads_with_the_users_case_and_gives_each_gpu_one_bar(cli, shipped):
    Store(shipped).save(make_run(limited_by="host"))
    lines = cli("plot", "--db", shipped, "-m", "*").out.splitlines()
    panel = [
        line.split()[0]
        for line in itertools.takewhile(lambda line: line.startswith(" "), lines[2:])
    ]
    assert lines[1].startswith("ResNet50, 224 px")
    assert panel == ["Test", "GTX", "Tesla", "GTX"]
    assert lines[2].endswith("host-bound")
    assert "Tesla P40, batch 128" in cli("plot", "--db", shipped, "--all").out
    Store(shipped).save(make_run(model="Novel"))
    assert (
        "Novel, batch 64, input size 224, train, stock (no matching result on another device"
        in cli("plot", "--db", shipped).out
    )


def test_a_panel_of_another_framework_alone_names_it(cli):
    Store().save(make_run(framework="jax", framework_version="0.11.0"))
    assert "JAX 0.11" in cli("plot").out.splitlines()[1]


def test_a_cpu_is_not_promised_a_place_in_the_ranking(cli):
    Store().save(make_run(device_type="cpu"))
    out = cli("plot", "-m", "ResNet50").out
    assert "No other device has a result" in out and "--ranking" not in out


def test_imported_results_of_one_gpu_do_not_crowd_out_our_runs(cli, shipped):
    sent = {
        "model": "BERT_base",
        "input_size": 128,
        "tokens_per_sample": 128,
        "source": "community",
    }
    Store(shipped).save(make_run(**sent))
    out = cli("plot", "--db", shipped, "--compare", "-m", "BERT_base").out
    header, title, bar = out.splitlines()[:3]
    assert "Tokens/s" in header and "128 tokens" in title and "V100" not in bar


def test_batch_has_a_row_for_each_model_and_size(cli, db):
    for model, size, batch in itertools.product(("ResNet50", "VGG16"), (32, 224), (8, 16)):
        Store(db).save(make_run(model=model, input_size=size, batch_size=batch))
    titles = [
        line.split(", train")[0]
        for line in cli("plot", "--batch").out.splitlines()
        if " px" in line
    ]
    assert sorted(titles) == [
        f"{model}, {size} px" for model in ("ResNet50", "VGG16") for size in (224, 32)
    ]


def test_one_wide_interval_does_not_flatten_the_history():
    rows = [make_run(0.1).row(), make_run(0.11).row(), make_run(0.1).row() | {"ci_low_s": 0.001}]
    assert history.chart(group_comparable_runs(rows)).figure.axes[0].get_ylim()[1] < 700


def test_the_note_on_unranked_runs_gives_each_reason_in_words(cli):
    for flags in [(), ("batch_uncertain",), ("implausible",)]:
        Store().save(make_run(flags=flags))
    out = cli("plot").out
    assert "1 whose batch size may be the total over all GPUs" in out
    assert "1 faster than the GPU's specs allow" in out
    assert "batch_uncertain" not in out


def test_a_method_is_named_in_words_and_does_not_repeat_the_software():
    facets = ["software", "method"]
    llmq = make_run(framework="llmq", framework_version=None, method="llmq-benchmark")
    assert labels.describe(llmq.row(), facets) == "llmq's benchmark"
    imported = make_run(method="other-table")
    assert labels.describe(imported.row(), facets) == "PyTorch 2.11, unknown timing method"


def test_a_long_text_after_a_short_bar_leaves_no_empty_margin():
    long_bar = bars.Bar("A", "A", value=10, low=10, high=10, text="10 x")
    short_bar = bars.Bar("B", "B", value=1, low=1, high=1, text="a long remark " * 5)
    figure = bars.draw([bars.Panel("Title", [long_bar, short_bar], "Speed")], "Footnote")
    renderer = FigureCanvasAgg(figure).get_renderer()
    right_edge = max(text.get_window_extent(renderer).x1 for text in figure.axes[0].texts)
    assert 0.95 < right_edge / figure.bbox.width <= 1


def test_panels_of_the_same_settings_say_what_their_results_leave_unknown(cli, shipped, tmp_path):
    table = tmp_path / "friend.csv"
    table.write_text(
        "GPU,Model,Batch size,Image size,Precision,images/sec\n"
        "RTX 4070,ResNet50,64,224,stock,310\nRTX 3090,ResNet50,64,224,stock,450\n"
    )
    assert cli("import", table, "--db", shipped).status == 0
    options = ["-m", "ResNet50", "-b", "64", "-s", "224", "--precision", "stock", "--db", shipped]
    out = " ".join(cli("plot", "--compare", *options).out.split())
    assert "train, stock (not recorded: classes, optimizer," in out


def test_the_panels_of_one_model_have_one_scale(cli, drawn):
    runs = [make_run(0.1, precision="fp32"), make_run(0.02, precision="bf16")]
    with Store().importing() as db:
        Store().put(db, runs)
    assert cli("plot", "--compare", "-m", "*").status == 0
    limits = [axes.get_xlim() for axes in drawn[0].axes]
    assert len(limits) >= 2 and len(set(limits)) == 1
