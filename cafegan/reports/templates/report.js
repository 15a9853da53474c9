const slider = document.getElementById("time");
if (slider) {
  const stepOf = (image) => Number(image.dataset.step);
  const steps = [...new Set([...document.querySelectorAll(".films img")].map(stepOf))];
  steps.sort((a, b) => a - b);
  const films = document.querySelector(".films");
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

const enlarged = document.getElementById("enlarged");
for (const button of document.querySelectorAll(".enlarge")) {
  button.addEventListener("click", (event) => {
    const small = button.querySelector("img:not([hidden])");
    const [large, pane] = [small.cloneNode(), enlarged.querySelector("div")];
    const box = small.getBoundingClientRect();
    enlarged.querySelector("span").textContent = button.previousElementSibling.textContent;
    pane.replaceChildren(large);
    enlarged.showModal();
    // It grows even where it already fills the window's width, and then it scrolls.
    const fit = Math.min(pane.clientWidth / box.width, pane.clientHeight / box.height);
    const scale = Math.max(fit, small.naturalWidth / box.width, 1.5);
    [large.width, large.height] = [box.width * scale, box.height * scale];
    if (!event.detail) return; // A key pressed it, and pointed at no part.
    pane.scrollTo(
      (event.clientX - box.left) * scale - pane.clientWidth / 2,
      (event.clientY - box.top) * scale - pane.clientHeight / 2,
    );
  });
}
enlarged?.querySelector("div").addEventListener("click", (event) => {
  if (event.detail < 2) enlarged.close(); // Or a double click would open it and close it.
});

for (const link of document.querySelectorAll("a[download]")) {
  link.href = URL.createObjectURL(new Blob([link.nextElementSibling.textContent]));
}
