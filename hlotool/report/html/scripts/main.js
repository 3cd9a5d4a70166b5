// Builds the page, and draws it again when its width or theme changes.

showSummary();
showFindings();
const timeline = showTimeline();
showBreakdowns();
showRoofline();
showMemory();
showOps();
showInspector();

const prefersDark = matchMedia("(prefers-color-scheme: dark)");
prefersDark.onchange = () => events.call("redraw");
section("theme").onclick = () => {
  const { dataset } = document.documentElement;
  const isDark = dataset.theme ? dataset.theme === "dark" : prefersDark.matches;
  dataset.theme = isDark ? "light" : "dark";
  events.call("redraw");
};

let drawnWidth = timeline.width;
new ResizeObserver(() => {
  if (timeline.canvas.clientWidth === drawnWidth) return;
  drawnWidth = timeline.canvas.clientWidth;
  events.call("redraw");
}).observe(timeline.element);
