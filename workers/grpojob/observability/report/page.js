// Parses the page's data, and renders the heading and findings. episodes.js and charts.js use the names that this defines.
"use strict";
const data = JSON.parse(document.getElementById("data").textContent);
const findElement = (selector) => document.querySelector(selector);
const formatCount = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

// `append` treats a string as text, never as markup. All text from a run goes through this function.
function createElement(tag, className, ...children) {
  const element = Object.assign(document.createElement(tag), { className });
  element.append(...children);
  return element;
}

document.title = findElement("h1").textContent = data.name;
findElement("#findings").append(...data.findings.map((finding) =>
  createElement("li", finding.severity, `${finding.text} `, createElement("span", "muted", finding.advice)),
));
