"""Every card's index, fastest first."""

from __future__ import annotations

from trainspeed import units
from trainspeed.compare.ranking import Place, Ranking
from trainspeed.report import labels
from trainspeed.report.charts import bars
from trainspeed.report.charts.bars import Bar, Panel
from trainspeed.report.charts.canvas import COLOURS, Chart
from trainspeed.report.text import ranking_text

MOST_BARS = 60
LOOKS = {"measured": (COLOURS[0], ""), "outside": (COLOURS[4], ""), "thin": ("#bbbbbb", "//")}


def _bar(place: Place) -> Bar:
    index = place.index
    text = f"{units.number(index.value)} x   {units.count(place.cases, 'case')}, {place.basis}"
    if split := ranking_text.split(place):
        text += f"; {split}"
    ends = (index.low or index.value, index.high or index.value)
    return Bar(labels.device(place.row()), place.device, index.value, *ends, text, LOOKS[place.basis])


def chart(ranking: Ranking) -> Chart:
    axis = f"Training speed, with {labels.device({'device': ranking.baseline})} as 1"
    panel = Panel("Cards by speed over like cases", list(map(_bar, ranking.places[:MOST_BARS])), axis)
    footnote = f"Dark: our own runs. Light: other tools' figures. Hatched: thin evidence. {ranking_text.METHOD}"
    return Chart(bars.draw([panel], footnote, reference=1.0), *ranking_text.table(ranking), ranking_text.notes(ranking))
