// The page stands in a frame of Airflow's, from the same origin.
const outer = parent.document;
const REFRESH_MS = 3000;

function followTheme() {
  const { classList } = outer.documentElement;
  document.documentElement.style.colorScheme = ["dark", "light"].find((name) => classList.contains(name)) ?? "";
}

// The frame may neither open a window nor lead Airflow elsewhere, so its links are followed from outside.
function followLink(event) {
  const link = event.target.closest("a[target]");
  if (link && outer !== document) {
    event.preventDefault();
    Object.assign(outer.createElement("a"), { href: link.href, target: link.target, rel: "noopener noreferrer" }).click();
  }
}

async function replaceMain(main) {
  const answer = await fetch(location.href);
  const fresh = new DOMParser().parseFromString(await answer.text(), "text/html").querySelector("main");
  for (const details of fresh?.querySelectorAll("details") ?? []) {
    details.open = document.getElementById(details.id)?.open ?? details.open;
  }
  main.replaceWith(fresh ?? main);
}

// A page that is slow to make is asked for less often, and none is replaced under text that is being selected.
async function refresh() {
  const main = document.querySelector("main[data-live]");
  const began = performance.now();
  if (main && !document.hidden && getSelection().isCollapsed) {
    await replaceMain(main).catch(console.warn);
  }
  if (main) {
    setTimeout(refresh, Math.max(REFRESH_MS, 5 * (performance.now() - began)));
  }
}

followTheme();
new MutationObserver(followTheme).observe(outer.documentElement, { attributeFilter: ["class"] });
document.addEventListener("click", followLink);
setTimeout(refresh, REFRESH_MS);
