// Sorts the report's tables, and draws its charts.
const COLOURS = ["#1f77b4", "#ff7f0e", "#2ca02c", "#d62728", "#9467bd", "#8c564b", "#e377c2", "#bcbd22", "#17becf"];
const LABEL_WIDTH = 48;  // characters, in the legend

function compareCells(a, b, direction) {
  const [x, y] = [a, b].map((cell) => Number(cell.dataset.order ?? NaN));
  if (Number.isNaN(x) !== Number.isNaN(y)) return Number.isNaN(x) ? 1 : -1;  // a missing figure stays last
  return direction * (Number.isNaN(x) ? a.textContent.localeCompare(b.textContent, "en", {numeric: true}) : x - y);
}

function sortBy(heading) {
  const direction = heading.ariaSort === "ascending" ? -1 : 1;
  for (const other of heading.parentElement.cells) other.ariaSort = null;
  heading.ariaSort = direction === 1 ? "ascending" : "descending";
  const body = heading.closest("table").tBodies[0];
  const column = heading.cellIndex;
  body.append(...[...body.rows].sort((a, b) => compareCells(a.cells[column], b.cells[column], direction)));
}

function wrapped(label) {
  const rows = [];
  for (const part of label.split(/(?<=, )/)) {
    if (rows.length && rows.at(-1).length + part.length <= LABEL_WIDTH) rows.push(rows.pop() + part);
    else rows.push(part);
  }
  return rows.join("<br>");
}

function tracesOf(line, place) {
  const hasColour = place < COLOURS.length;
  const colour = line.failed ? "#000000" : hasColour ? COLOURS[place] : "#bbbbbb";
  const group = String(place);
  const mean = {
    x: line.x.length ? line.x : [null],  // so that the legend has it
    y: line.x.length ? line.mean : [null],
    name: wrapped(line.label),
    legendgroup: group,
    legendrank: line.failed ? 0 : place + 1,
    mode: hasColour || line.failed || line.x.length === 1 ? "lines+markers" : "lines",
    line: {color: colour, dash: line.failed ? "dot" : "solid"},
    marker: {size: line.failed ? 7 : 4, symbol: line.failed ? "x" : "circle"},
    hoverlabel: {namelength: -1},
  };
  const band = {
    x: [...line.x, ...[...line.x].reverse()],
    y: [...line.highest, ...[...line.lowest].reverse()],
    legendgroup: group,
    showlegend: false,
    hoverinfo: "skip",
    mode: "none",
    fill: "toself",
    fillcolor: `${colour}33`,
  };
  return line.lowest.some((value, index) => value < line.highest[index]) ? [band, mean] : [mean];
}

function draw(place) {
  const chart = JSON.parse(place.firstElementChild.textContent);
  const layout = {
    margin: {t: 25, b: 45, l: 65, r: 10},
    showlegend: true,
    legend: {tracegroupgap: 0},
    xaxis: {title: {text: chart.x_label}, rangemode: "tozero", type: chart.is_logarithmic ? "log" : "linear"},
    yaxis: {title: {text: chart.y_label}, range: chart.y_range, exponentformat: "none"},
  };
  const traces = chart.lines.map(tracesOf).reverse().flat();  // the best lies on top
  const options = {displaylogo: false, showSendToCloud: false, responsive: true, doubleClick: "reset"};
  Plotly.newPlot(place, traces, layout, options);
}

for (const heading of document.querySelectorAll("th")) heading.addEventListener("click", () => sortBy(heading));
document.querySelectorAll(".chart").forEach(draw);
