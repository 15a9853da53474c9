const DRAG_PX = 8;
const NEAR_PX = 12;
const FEWEST_STEPS = 4;

const runs = [...document.querySelectorAll(".legend .run")].map((label) => ({
  name: label.querySelector("span").textContent,
  box: label.querySelector("input"),
  pen: label.querySelector("svg"),
  style: label.getAttribute("style"),
  failure: label.dataset.failure,
}));
const view = { range: null, zoomed: false, step: null, selection: null, smooth: false };
const charts = [...document.querySelectorAll(".charts figure")].map((f) => new Chart(f, runs, view));
const control = (id) => document.getElementById(id);

function lastStep() {
  return Math.max(1, ...charts.flatMap((chart) => chart.shown.map((line) => line.steps.at(-1))));
}

// Shows `span` steps from `first`, or as nearly so as the runs that are shown allow.
function show(first = 0, span = Infinity) {
  const last = lastStep();
  span = Math.min(Math.max(Math.round(span), FEWEST_STEPS), last);
  first = clamp(Math.round(first), 0, last - span);
  view.range = [first, first + span];
  view.zoomed = span < last;
  control("zoom-out").disabled = control("zoom-reset").disabled = !view.zoomed;
  for (const chart of charts) chart.draw();
}

function zoom(factor) {
  const [first, last] = view.range;
  const span = (last - first) * factor;
  show((view.step ?? (first + last) / 2) - span / 2, span);
}

function readAt(step) {
  const [first, last] = view.range;
  view.step = step;
  if (step !== null && (step < first || step > last)) zoom(1);
  else for (const chart of charts) chart.read();
}

function goTo(step) {
  control("step").value = step;
  readAt(step);
}

function followPointer(chart) {
  const { plot } = chart;
  let pressed = null;
  const stepAt = (x) => {
    const share = (x - plot.getBoundingClientRect().left - chart.left) / chart.width;
    return chart.x.at(clamp(share, 0, 1));
  };
  const point = (event) => {
    const [first, last] = view.range;
    const steps = chart.steps.filter((step) => step >= first && step <= last);
    const wanted = stepAt(event.clientX);
    const step = steps.length ? steps[nearest(steps, wanted)] : Math.round(wanted);
    const y = event.clientY - plot.getBoundingClientRect().top;
    const gap = (line) => Math.abs(chart.down(line.values[nearest(line.steps, step)]) - y);
    chart.pick(chart.shown.filter((line) => gap(line) < NEAR_PX).sort((a, b) => gap(a) - gap(b))[0]);
    const dragged = pressed !== null && Math.abs(event.clientX - pressed) > DRAG_PX;
    view.selection = dragged ? [stepAt(pressed), wanted].sort((a, b) => a - b) : null;
    goTo(step);
  };
  plot.onpointermove = point;
  plot.onpointerdown = (event) => {
    // A finger slides along to read, so only a mouse drags to zoom.
    if (event.pointerType === "mouse" && event.button === 0) {
      pressed = event.clientX;
      plot.setPointerCapture(event.pointerId);
    }
    point(event);
  };
  plot.onpointerup = plot.onpointercancel = () => {
    const { selection } = view;
    pressed = view.selection = null;
    if (selection) show(selection[0], selection[1] - selection[0]);
  };
  plot.onpointerleave = plot.onblur = () => {
    chart.pick(null);
    chart.read();
  };
  plot.ondblclick = () => show();
}

function followKeys(chart) {
  const move = (by) => {
    const { steps } = chart;
    const from = view.step ?? steps.at(-1);
    const place = by > 0 ? placeOf(steps, from + 1) - 1 : placeOf(steps, from);
    if (steps.length) goTo(steps[clamp(place + by, 0, steps.length - 1)]);
  };
  const pick = (by) => {
    const choices = [null, ...chart.shown];
    chart.pick(choices.at((Math.max(choices.indexOf(chart.picked), 0) + by) % choices.length), true);
    chart.read();
  };
  chart.plot.onkeydown = (event) => {
    const stride = event.shiftKey ? 10 : 1;
    const action = {
      ArrowLeft: () => move(-stride),
      ArrowRight: () => move(stride),
      Home: () => move(-Infinity),
      End: () => move(Infinity),
      ArrowUp: () => pick(-1),
      ArrowDown: () => pick(1),
      "+": () => zoom(1 / 2),
      "=": () => zoom(1 / 2),
      "-": () => zoom(2),
      0: () => show(),
    }[event.key];
    if (!action || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    action();
  };
  // A screen reader hears the chart that has the focus, and not all of them at once.
  for (const [event, live] of [["focus", "polite"], ["blur", "off"]]) {
    chart.plot.addEventListener(event, () => chart.part(".readout").setAttribute("aria-live", live));
  }
}

for (const group of document.querySelectorAll(".legend > div")) {
  const [row, ...seeds] = group.querySelectorAll("input");
  group.onchange = ({ target }) => {
    if (target === row) for (const seed of seeds) seed.checked = row.checked;
    row.checked = seeds.some((seed) => seed.checked);
    row.indeterminate = row.checked && !seeds.every((seed) => seed.checked);
    for (const film of document.querySelectorAll(`.films [data-row="${row.value}"]`)) {
      film.hidden = !row.checked;
    }
    if (view.zoomed) show(view.range[0], view.range[1] - view.range[0]);
    else show();
  };
}
control("step").oninput = ({ target }) => readAt(target.value === "" ? null : Number(target.value));
control("smooth").onchange = ({ target }) => {
  view.smooth = target.checked;
  for (const chart of charts) chart.draw();
};
control("zoom-in").onclick = () => zoom(1 / 2);
control("zoom-out").onclick = () => zoom(2);
control("zoom-reset").onclick = () => show();
show();
for (const chart of charts) {
  followPointer(chart);
  followKeys(chart);
  chart.part(".log").onchange = chart.part(".spikes").onchange = () => chart.draw();
  new ResizeObserver(() => chart.draw()).observe(chart.plot);
}
