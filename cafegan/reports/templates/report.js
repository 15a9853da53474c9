for (const box of document.querySelectorAll(".legend input")) {
  box.addEventListener("change", () => {
    for (const part of document.querySelectorAll(`[data-row="${box.value}"]`)) {
      part.toggleAttribute("hidden", !box.checked);
    }
  });
}

const slider = document.getElementById("time");
if (slider) {
  const stepOf = (image) => Number(image.dataset.step);
  const steps = [...new Set([...document.querySelectorAll(".films img")].map(stepOf))];
  steps.sort((a, b) => a - b);
  const films = document.querySelector(".films");
  films.addEventListener("click", ({ target }) => {
    if (!target.matches("img")) return;
    films.classList.toggle("large");
    target.scrollIntoView({ block: "nearest" });
  });
  slider.max = slider.value = steps.length - 1;
  slider.addEventListener("input", () => {
    for (const film of films.children) {
      const images = [...film.querySelectorAll("img")];
      const shown = images.findLast((image) => stepOf(image) <= steps[slider.value]) ?? images[0];
      for (const image of images) image.hidden = image !== shown;
      film.querySelector("output").textContent = stepOf(shown).toLocaleString("en");
    }
  });
}

for (const link of document.querySelectorAll("a[download]")) {
  link.href = URL.createObjectURL(new Blob([link.nextElementSibling.textContent]));
}
