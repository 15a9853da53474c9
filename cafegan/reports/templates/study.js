const byId = (id) => document.getElementById(id);
const study = JSON.parse(byId("study").textContent);
const storageKey = `study-${study.study}`;
// A second press this soon is the same press, and must not answer a pair that nobody saw.
const SHORTEST_LOOK_MS = 200;
const SIDES = { ArrowLeft: "left", 1: "left", ArrowRight: "right", 2: "right" };

let session = recall();
let shownAt = null;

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
  session = { participant, plan, answers: [] };
  remember();
}

const currentTrial = () => session?.plan[session.answers.length];
const fileName = () => `answers-${session.participant}.json`;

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

function choose(choice) {
  const milliseconds = Math.round(performance.now() - shownAt);
  if (shownAt === null || milliseconds < SHORTEST_LOOK_MS) return;
  session.answers.push({ ...currentTrial(), choice, milliseconds });
  document.activeElement.blur();
  remember();
  if (!currentTrial()) save();
}

function goBack() {
  session.answers.pop();
  remember();
}

function save() {
  const { participant, answers } = session;
  const saved = new Date().toISOString();
  const file = { ...study.header, study: study.study, participant, saved, answers };
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([JSON.stringify(file)], { type: "application/json" }));
  link.download = fileName();
  link.click();
}

byId("start").onclick = start;
byId("left").onclick = () => choose("left");
byId("right").onclick = () => choose("right");
byId("back").onclick = goBack;
byId("save").onclick = byId("save-early").onclick = save;
byId("again").onclick = () => {
  if (!confirm(`Is ${fileName()} saved? This page will forget its answers.`)) return;
  session = null;
  remember();
};
addEventListener("keydown", (event) => {
  if (event.repeat || event.altKey || event.ctrlKey || event.metaKey) return;
  if (!session && event.key === "Enter") start();
  else if (session && event.key === "Backspace") goBack();
  else if (currentTrial() && event.key in SIDES) choose(SIDES[event.key]);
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
