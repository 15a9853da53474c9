const MARGIN = { top: 10, right: 20, bottom: 24 };
const MOST_DOTS = 60;
const LETTER_PX = 7.5;

function drawn(parent, tag, attributes = {}, text = "") {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return parent.appendChild(element);
}

// The place of the first of the sorted steps that is not below `step`.
function placeOf(steps, step) {
  let [low, high] = [0, steps.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (steps[middle] < step) low = middle + 1;
    else high = middle;
  }
  return low;
}

function nearest(steps, step) {
  const place = Math.min(placeOf(steps, step), steps.length - 1);
  return place > 0 && step - steps[place - 1] <= steps[place] - step ? place - 1 : place;
}

function medianAround(values, place, reach) {
  const near = values.slice(Math.max(place - reach, 0), place + reach + 1).filter(Number.isFinite);
  return near.sort((a, b) => a - b)[near.length >> 1];
}

// Draws one figure. All share the `view`: the steps that are shown, and the one that is read.
class Chart {
  constructor(figure, runs, view) {
    const { lines, ...facts } = JSON.parse(figure.querySelector("script").textContent);
    Object.assign(this, facts, { view, picked: null, isolates: false, part: (name) => figure.querySelector(name) });
    this.plot = this.part(".plot");
    this.lines = lines.map(({ run, gaps, values, logged, unsure }) => {
      let step = 0;
      const steps = gaps.map((gap) => (step += gap));
      return { run: runs[run], steps, values: values.map(Number), logged, unsure: new Set(unsure) };
    });
  }

  get shown() {
    return this.lines.filter((line) => line.run.box.checked);
  }

  across(step) {
    return this.left + this.width * this.x.share(step);
  }

  // What has no place on the axis lies on its edge.
  down(value) {
    const share = this.fits(value) ? clamp(this.y.share(value), -20, 20) : value <= 0 ? 0 : 1;
    return MARGIN.top + this.height * (1 - share);
  }

  fits(value) {
    return Number.isFinite(value) && (value > 0 || !this.isLog);
  }

  // A score has the table's decimals, so that the two agree.
  figure(value) {
    if (this.decimals !== null) return value.toFixed(this.decimals);
    return Math.abs(value) >= 1e9 ? value.toExponential() : String(Number(value.toPrecision(this.digits)));
  }

  draw() {
    if (!this.plot.clientWidth) return;
    this.isLog = this.part(".log").checked;
    this.steps = [...new Set(this.shown.flatMap((line) => line.steps))].sort((a, b) => a - b);
    const canvas = this.part(".drawing");
    canvas.replaceChildren();
    this.layOut();
    this.drawAxes(canvas);
    const box = [this.left - 6, MARGIN.top - 6, this.width + 12, this.height + 12];
    const [x, y, width, height] = box;
    const clipped = drawn(canvas, "svg", { x, y, width, height, viewBox: box.join(" ") });
    for (const line of this.shown) this.drawLine(clipped, line);
    this.part(".remarks").replaceChildren(...this.remarks());
    this.part(".readout table").replaceChildren(...this.shown.map((line) => this.rowOf(line)));
    this.read();
  }

  layOut() {
    const [first, last] = this.view.range;
    const within = (line, more) =>
      line.values.slice(Math.max(placeOf(line.steps, first) - more, 0), placeOf(line.steps, last + 1) + more);
    // A line that only crosses the view has its nearest points outside it.
    const own = (line) => within(line, within(line, 0).length < 2 && line.steps.at(-1) >= first ? 1 : 0);
    const sorted = (line) => Float64Array.from(own(line).filter((value) => this.fits(value))).sort();
    const lists = this.shown.map(sorted).filter((values) => values.length);
    const whole = lists.length ? rangeOf(lists) : [1, 1];
    const usual = this.isLog || this.isScore ? null : withoutSpikes(lists);
    const spikes = this.part(".spikes");
    spikes.parentElement.hidden = !usual;
    spikes.nextElementSibling.textContent =
      `Show the spikes: values span ${whole.map((value) => this.figure(value)).join(" to ")}`;
    this.y = (this.isLog ? logAxis : linearAxis)(...(usual && !spikes.checked ? usual : whole));
    this.x = stepAxis(this.view.range);
    this.left = 10 + LETTER_PX * Math.max(4, ...this.y.ticks.map((tick) => tickLabel(tick).length));
    this.width = this.plot.clientWidth - this.left - MARGIN.right;
    this.height = this.plot.clientHeight - MARGIN.top - MARGIN.bottom;
  }

  drawAxes(canvas) {
    for (const tick of this.y.ticks) {
      const y = this.down(tick);
      drawn(canvas, "line", { x1: this.left, x2: this.left + this.width, y1: y, y2: y });
      drawn(canvas, "text", { class: "y", x: this.left - 8, y: y + 4, "text-anchor": "end" }, tickLabel(tick));
    }
    const y = MARGIN.top + this.height + 20;
    for (const tick of this.x.ticks) {
      drawn(canvas, "text", { class: "x", x: this.across(tick), y, "text-anchor": "middle" }, tickLabel(tick));
    }
  }

  drawLine(canvas, line) {
    const { run, steps, values, unsure } = line;
    const from = Math.max(placeOf(steps, this.view.range[0]) - 1, 0);
    const to = Math.min(placeOf(steps, this.view.range[1]) + 1, steps.length);
    const joins = (i) => i >= from && i < to && this.fits(values[i]) && !unsure.has(steps[i]);
    const paths = { line: "", dots: "", unsure: "", fault: "" };
    const reach = this.view.smooth && !this.isScore ? Math.min(Math.floor((to - from) / 50), 15) : 0;
    for (let i = from; i < to; i++) {
      const value = reach && this.fits(values[i]) ? medianAround(values, i, reach) : values[i];
      const point = `${this.across(steps[i]).toFixed(1)},${this.down(value).toFixed(1)}`;
      const ring = (r) => `M${point}m${-r},0a${r},${r} 0 1 0 ${2 * r},0a${r},${r} 0 1 0 ${-2 * r},0`;
      const failed = run.failure !== undefined && !this.isScore && i === steps.length - 1;
      const cross = `M${point}m-5,-5l10,10m0,-10l-10,10m5,-5`;
      if (!Number.isFinite(value)) paths.fault += i > from && Object.is(value, values[i - 1]) ? `L${point}` : cross;
      else if (failed) paths.fault += cross;
      if (joins(i)) {
        paths.line += (joins(i - 1) ? "L" : "M") + point;
        if (to - from <= MOST_DOTS || !(joins(i - 1) || joins(i + 1))) paths.dots += ring(2);
      } else if (this.fits(values[i])) paths.unsure += ring(3);
    }
    line.group = drawn(canvas, "g", { "data-run": run.name, style: run.style });
    for (const [kind, d] of Object.entries(paths)) if (d) drawn(line.group, "path", { class: kind, d });
  }

  *remarks() {
    const remark = (textContent, className = "") =>
      Object.assign(document.createElement("li"), { textContent, className });
    const lines = this.shown;
    for (const { run, steps, values } of lines) {
      const first = values.findIndex((value) => !Number.isFinite(value));
      const lasting = values.findLastIndex(Number.isFinite) + 1;
      const step = (place) => `step ${spelt(steps[place])}`;
      if (first >= 0 && first < lasting) {
        yield remark(`× ${run.name} is ${values[first]} at ${step(first)}, and recovers.`, "fault");
      }
      if (lasting < values.length) {
        yield remark(`× ${run.name} is ${values[lasting]} from ${step(lasting)} on.`, "fault");
      }
      if (run.failure !== undefined && !this.isScore) {
        yield remark(`× ${run.name} failed after ${step(steps.length - 1)}${run.failure && ": "}${run.failure}.`, "fault");
      }
    }
    if (lines.some((line) => line.unsure.size)) {
      yield remark("○ The protocol of these scores was not recorded. They may not be comparable.");
    }
    if (this.isLog && lines.some((line) => line.values.some((value) => value <= 0))) {
      yield remark("Values of zero or less are not drawn on a log scale.");
    }
    if (this.view.smooth && !this.isScore) yield remark("Lines are running medians. Readings are as logged.");
    const total = (count) => lines.reduce((sum, line) => sum + count(line), 0);
    const [held, logged] = [total((line) => line.steps.length), total((line) => line.logged)];
    if (held < logged) yield remark(`The page holds ${spelt(held)} of the ${spelt(logged)} logged values.`);
  }

  rowOf(line) {
    line.row = document.createElement("tr");
    line.row.style.cssText = line.run.style;
    line.row.insertCell().append(line.run.pen.cloneNode(true), line.run.name);
    line.row.insertCell();
    line.row.insertCell();
    return line.row;
  }

  // Each run's point that is nearest to the step, with its own step. Nothing is interpolated.
  read() {
    if (!this.x) return;
    const { step, selection, range } = this.view;
    const cursor = this.part(".cursor");
    const inView = (at) => step !== null && at >= range[0] && at <= range[1];
    const [top, bottom] = [MARGIN.top, MARGIN.top + this.height];
    cursor.replaceChildren();
    if (selection) {
      const [x, end] = selection.map((at) => this.across(at));
      drawn(cursor, "rect", { x, y: top, width: end - x, height: this.height });
    }
    if (inView(step)) drawn(cursor, "line", { x1: this.across(step), x2: this.across(step), y1: top, y2: bottom });
    this.plot.classList.toggle("picking", this.isolates && this.shown.includes(this.picked));
    for (const line of this.shown) {
      const place = nearest(line.steps, step ?? Infinity);
      const [at, value] = [line.steps[place], line.values[place]];
      line.row.cells[1].textContent = `step ${spelt(at)}`;
      line.row.cells[2].textContent = (line.unsure.has(at) ? "○ " : "") + this.figure(value);
      line.row.classList.toggle("elsewhere", step !== null && at !== step);
      for (const part of [line.row, line.group]) part.classList.toggle("picked", line === this.picked);
      const cy = clamp(this.down(value), top, bottom);
      if (inView(at)) drawn(cursor, "circle", { cx: this.across(at), cy, r: line === this.picked ? 6.5 : 4, style: line.run.style });
    }
  }

  // Fading the other runs would flicker under a moving pointer, so only keys isolate one.
  pick(line, isolates = false) {
    Object.assign(this, { picked: line, isolates });
    const readout = this.part(".readout");
    if (line) readout.scrollTop = line.row.offsetTop - readout.clientHeight / 2;
  }
}
