const TICKS = 5;
const OUTLIERS = 0.02;

const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const spelt = (step) => step.toLocaleString("en");

function roundStep(rough) {
  const power = 10 ** Math.floor(Math.log10(rough));
  return [1, 2, 5, 10].map((n) => n * power).find((step) => step >= rough);
}

function multiples(step, first, last) {
  return Array.from({ length: last - first + 1 }, (_, n) => (first + n) * step);
}

function stepAxis([low, high]) {
  const step = roundStep(Math.max((high - low) / TICKS, 1));
  return {
    ticks: multiples(step, Math.ceil(low / step), Math.floor(high / step)),
    share: (value) => (value - low) / (high - low),
    at: (share) => low + share * (high - low),
  };
}

// From one round number to another.
function linearAxis(low, high) {
  if (high - low <= 1e-5 * Math.abs(high) + 1e-30) {
    const margin = Math.abs(high) < 1e-20 ? 1 : Math.abs(high) / 100;
    [low, high] = [low - margin, high + margin];
  }
  const step = roundStep((high - low) / TICKS);
  const ticks = multiples(step, Math.floor(low / step), Math.ceil(high / step));
  return { ticks, share: (value) => (value - ticks[0]) / (ticks.at(-1) - ticks[0]) };
}

function logAxis(low, high) {
  const [first, last] = [Math.floor(Math.log10(low)), Math.ceil(Math.log10(high))];
  let ticks;
  if (high / low > 100) {
    const stride = Math.ceil((last - first) / TICKS);
    const powers = multiples(stride, Math.floor(first / stride), Math.ceil(last / stride));
    ticks = powers.map((power) => 10 ** power);
  } else if (high / low > 3) {
    const all = multiples(1, first - 1, last).flatMap((p) => [1, 2, 5].map((n) => n * 10 ** p));
    ticks = all.slice(all.findLastIndex((t) => t <= low), all.findIndex((t) => t >= high) + 1);
  } else {
    ticks = linearAxis(low, high).ticks.filter((tick) => tick > 0);
  }
  const bottom = Math.min(ticks[0], low);
  return { ticks, share: (value) => Math.log(value / bottom) / Math.log(ticks.at(-1) / bottom) };
}

// The range of sorted lists, without the few values at each one's ends that may be spikes.
function rangeOf(lists, outliers = 0) {
  const skipped = (values) => Math.floor(values.length * outliers);
  return [
    Math.min(...lists.map((values) => values[skipped(values)])),
    Math.max(...lists.map((values) => values.at(-1 - skipped(values)))),
  ];
}

// The range without spikes, or null if they do not flatten the rest.
function withoutSpikes(lists) {
  const [[low, high], [least, most]] = [rangeOf(lists, OUTLIERS), rangeOf(lists)];
  return high > low && most - least > 4 * (high - low) ? [low, high] : null;
}

function tickLabel(value) {
  const size = Math.abs(value);
  const short = (number) => Number(number.toPrecision(8));
  if (size >= 1e9 || (size > 0 && size < 1e-4)) return short(value).toExponential();
  if (size >= 1e6) return `${short(value / 1e6)}M`;
  return size >= 1e3 ? `${short(value / 1e3)}k` : String(short(value));
}
