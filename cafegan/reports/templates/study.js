const byId = (id) => document.getElementById(id);
const study = JSON.parse(byId("study").textContent);
const storageKey = `study-${study.study}`;
// A press this soon is the rest of a double click, and must not answer a pair that nobody saw.
const SHORTEST_LOOK_MS = 500;
const SAME_SPOT_PX = 40;
const SIDES = { ArrowLeft: "left", 1: "left", ArrowRight: "right", 2: "right" };

let session = recall();
let shownAt = null;
let lastClick = null;

function shuffled(count) {
  const order = [...Array(count).keys()];
  for (let i = count - 1; i > 0; i--) {
    const j = Math.floor(Math.random() * (i + 1));
    [order[i], order[j]] = [order[j], order[i]];
  }
  return order;
}

function recall() {
  try {
    const kept = JSON.parse(localStorage.getItem(storageKey));
    return kept?.plan?.length === study.trials && Array.isArray(kept.answers) ? kept : null;
  } catch {
    return null;
  }
}

function remember() {
  try {
    localStorage.setItem(storageKey, JSON.stringify(session));
  } catch {
    byId("forgetful").hidden = false;
  }
}

function changed() {
  if (session) session.unsaved = true;
  remember();
  show();
}

// Each participant has an order, pairs and sides of their own, and sees no picture twice.
function start() {
  const bytes = crypto.getRandomValues(new Uint8Array(6));
  const plan = shuffled(study.prompts.length).slice(0, study.trials).map((prompt) => {
    const [left, right] = shuffled(study.pictures);
    return { prompt, left, right };
  });
  const participant = [...bytes].map((byte) => byte.toString(16).padStart(2, "0")).join("");
  session = { participant, plan, answers: [], files: 0, savedAt: 0 };
  changed();
}

const currentTrial = () => session?.plan[session.answers.length];
// Changed answers get a new name. The browser would leave the old name to the old file.
const fileName = () => `answers-${session.participant}${session.files > 1 ? `-${session.files}` : ""}.json`;

function show() {
  const trial = currentTrial();
  shownAt = null;
  byId("welcome").hidden = Boolean(session);
  byId("trial").hidden = !trial;
  byId("end").hidden = !session || Boolean(trial);
  if (session) byId("file").textContent = fileName();
  if (!trial) return;
  const strip = new Image();
  strip.onload = () => {
    if (trial !== currentTrial()) return;
    for (const side of ["left", "right"]) {
      const canvas = byId(side).querySelector("canvas");
      canvas.width = canvas.height = study.side;
      canvas.getContext("2d").drawImage(strip, -trial[side] * study.side, 0);
    }
    const done = session.answers.length;
    byId("prompt").textContent = study.prompts[trial.prompt];
    byId("progress").value = done;
    byId("count").textContent = `${done + 1} of ${study.trials}`;
    byId("back").disabled = byId("save-early").disabled = done === 0;
    shownAt = performance.now();
  };
  strip.src = study.strips[trial.prompt];
}

function choose(choice, event) {
  // The event's own time, as a busy phone may hand it over much later.
  const milliseconds = Math.round(event.timeStamp - shownAt);
  if (shownAt === null || milliseconds < SHORTEST_LOOK_MS) return;
  session.answers.push({ ...currentTrial(), choice, milliseconds });
  document.activeElement.blur();
  changed();
  if (!currentTrial()) save();
}

function goBack() {
  if (session.answers.pop()) changed();
}

function save() {
  if (session.unsaved) {
    session.unsaved = false;
    session.files += 1;
    // The tally takes the latest file, so this must rise even if the clock is set back.
    session.savedAt = Math.max(Date.now(), session.savedAt + 1);
    remember();
  }
  byId("file").textContent = fileName();
  const { participant, answers } = session;
  const saved = new Date(session.savedAt).toISOString();
  const file = { ...study.header, study: study.study, participant, saved, answers };
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([JSON.stringify(file)], { type: "application/json" }));
  link.download = fileName();
  link.click();
}

function startAgain() {
  if (!confirm(`Is ${fileName()} saved? This page will forget its answers.`)) return;
  session = null;
  changed();
}

// The second half of a double click lands on whatever the first half put under the pointer.
function onClick(id, act) {
  byId(id).onclick = (event) => {
    const repeats =
      lastClick &&
      event.detail > 0 &&
      Math.hypot(event.clientX - lastClick.clientX, event.clientY - lastClick.clientY) < SAME_SPOT_PX &&
      (event.detail > 1 || event.timeStamp - lastClick.timeStamp < SHORTEST_LOOK_MS);
    if (repeats) return;
    lastClick = event;
    act(event);
  };
}

onClick("start", start);
for (const side of ["left", "right"]) onClick(side, (event) => choose(side, event));
for (const id of ["back", "correct"]) onClick(id, goBack);
for (const id of ["save", "save-early"]) onClick(id, save);
onClick("again", startAgain);
addEventListener("keydown", (event) => {
  if (event.repeat || event.altKey || event.ctrlKey || event.metaKey) return;
  if (!session && event.key === "Enter") start();
  else if (session && event.key === "Backspace") goBack();
  else if (currentTrial() && event.key in SIDES) choose(SIDES[event.key], event);
  else return;
  event.preventDefault();
});
// The same page in a second tab must not write older answers over newer ones.
addEventListener("storage", (event) => {
  if (event.key !== storageKey) return;
  session = recall();
  show();
});
show();
