// A page stands in a frame of Airflow's, from the same origin, or by itself.
const outer = parent.document;

function followTheme() {
  const { classList } = outer.documentElement;
  document.documentElement.style.colorScheme = ["dark", "light"].find((name) => classList.contains(name)) ?? "";
}

// Airflow's UI keeps the chosen time zone in the browser's storage. Without one, it uses the browser's.
function showLocalTimes(root) {
  const timeZone = JSON.parse(localStorage.getItem("timezone") ?? "null") ?? undefined;
  const format = new Intl.DateTimeFormat("sv-SE", { timeZone, dateStyle: "short", timeStyle: "short" });
  for (const element of root.querySelectorAll("[data-time]")) {
    element.textContent = format.format(new Date(element.dataset.time));
  }
}

function onClick(event) {
  // The frame may neither open a window nor lead Airflow elsewhere, so its links are followed from outside.
  const link = event.target.closest("a[target]");
  if (link && outer !== document) {
    event.preventDefault();
    Object.assign(outer.createElement("a"), { href: link.href, target: link.target, rel: "noopener noreferrer" }).click();
  }
  // The clipboard's newer API exists only under HTTPS.
  const button = event.target.closest("button.copy");
  if (button) {
    getSelection().selectAllChildren(button.previousElementSibling);
    document.execCommand("copy");
  }
}

// Change only what differs, so that a selection, the scroll position and what the user has unfolded all stay.
function update(node, fresh) {
  if (node.nodeName !== fresh.nodeName || node.id !== fresh.id) {
    node.replaceWith(fresh);
  } else if (node.nodeType !== Node.ELEMENT_NODE) {
    if (node.data !== fresh.data) node.data = fresh.data;
  } else {
    for (const name of new Set([...node.getAttributeNames(), ...fresh.getAttributeNames()])) {
      const value = fresh.getAttribute(name);
      if (name === "open" || value === node.getAttribute(name)) continue;
      value === null ? node.removeAttribute(name) : node.setAttribute(name, value);
    }
    const [children, freshChildren] = [[...node.childNodes], [...fresh.childNodes]];
    children.slice(freshChildren.length).forEach((child) => child.remove());
    freshChildren.forEach((child, index) => (children[index] ? update(children[index], child) : node.append(child)));
  }
}

async function refresh(main) {
  const url = new URL(location.href);
  url.searchParams.set("unless", main.dataset.fingerprint ?? "");
  const answer = await fetch(url);
  if (answer.status !== 204) {
    const fresh = new DOMParser().parseFromString(await answer.text(), "text/html").querySelector("main");
    showLocalTimes(fresh);
    update(main, fresh);
  }
}

async function keepRefreshing() {
  const main = document.querySelector("main");
  const seconds = Number(main.dataset.refresh);
  for (let took = 0; seconds; ) {
    // A page that is slow to make is asked for less often.
    await new Promise((resolve) => setTimeout(resolve, Math.max(1000 * seconds, 5 * took)));
    const began = performance.now();
    if (!document.hidden) {
      document.getElementById("stale").hidden = await refresh(main).then(() => true, () => false);
    }
    took = performance.now() - began;
  }
}

followTheme();
new MutationObserver(followTheme).observe(outer.documentElement, { attributeFilter: ["class"] });
addEventListener("storage", () => showLocalTimes(document));
document.addEventListener("click", onClick);
document.addEventListener("submit", () => (document.getElementById("checking").hidden = false));
document.addEventListener("DOMContentLoaded", () => {
  showLocalTimes(document);
  keepRefreshing();
});
