// Sends each picture that is dropped, pasted or chosen to /predict, one at a time.

async function ask(file) {
  const body = new FormData(), token = document.querySelector("#token")?.value.trim();
  body.append("file", file);
  const response = await fetch("predict", { method: "POST", body, headers: token ? { Authorization: `Bearer ${token}` } : {} });
  // A proxy's own refusal is a page, not JSON.
  const answer = await response.json().catch(() => ({ error: `A proxy in front of the server answered ${response.status}.` }));
  if (!response.ok) throw new Error(response.status === 401 ? "The token is missing or wrong." : answer.error);
  return answer;
}

async function classify(files) {
  for (const file of [...files]) {
    const figure = document.querySelector("#answer").content.firstElementChild.cloneNode(true);
    const [image, title, detail, name] = figure.querySelectorAll("img, strong, span, small");
    image.src = URL.createObjectURL(file);
    name.textContent = file.name;
    document.querySelector("#answers").prepend(figure);
    try {
      const { version, predictions: [{ label, confidence, status, reason }] } = await ask(file);
      const guess = `${label}, ${Math.round(100 * confidence)}%`;
      title.textContent = { ok: guess, unsure: "Unsure:", unreadable: "Unreadable:" }[status];
      title.className = { ok: "right", unsure: "unsure", unreadable: "wrong" }[status];
      detail.textContent = status === "unsure" ? `${reason}. At best ${guess}.` : reason;
      name.textContent += ` · ${version}`;
    } catch (error) {
      Object.assign(title, { textContent: "No answer.", className: "wrong" });
      detail.textContent = error.message;
    }
  }
}

document.querySelector("#drop input").onchange = ({ target }) => (classify(target.files), (target.value = ""));
addEventListener("dragover", (event) => event.preventDefault());
addEventListener("drop", (event) => (event.preventDefault(), classify(event.dataTransfer.files)));
addEventListener("paste", (event) => classify(event.clipboardData.files));
