// A table that sorts, folds, and shows a page of rows at a time, so that ten thousand cost no more than ten.

/**
 * A column has a `title` and a `cell(row)`, and optionally a sort `key(row)`, a `hint`, and the flags `number`,
 * `bar`, `wide` and `optional` (left out where room is short). A row may have `children`, which show while it `isOpen`.
 */
class Table {
  constructor(columns, rows, { pageSize = 25, sortBy = null } = {}) {
    Object.assign(this, { columns, pageSize, descending: true });
    this.sortColumn = columns.find((column) => column.title === sortBy);
    this.headings = columns.map((column) => el(
      `th${cellClasses(column)}`,
      { scope: "col", title: column.hint ?? "" },
      column.key ? button(column.title, () => this.sort(column), ".plain") : column.title,
    ));
    this.body = el("tbody");
    this.count = el("span.muted");
    this.footer = el("div.toolbar", button("Show more", () => this.showMore()), this.count);
    this.element = el("div.table", el("table", el("thead", el("tr", this.headings)), this.body), this.footer);
    this.show(rows);
  }

  show(rows) {
    Object.assign(this, { rows, shown: this.pageSize });
    this.draw();
  }

  showMore() {
    const first = this.body.rows.length;
    this.shown += 100;
    this.draw();
    this.focusRow(first);
  }

  sort(column) {
    this.descending = column === this.sortColumn ? !this.descending : Boolean(column.number);
    this.sortColumn = column;
    this.draw();
  }

  focusRow(index) {
    const row = this.body.rows[index];
    (row.querySelector("button") ?? Object.assign(row, { tabIndex: -1 })).focus({ preventScroll: true });
  }

  sorted(rows) {
    const order = this.descending ? d3.descending : d3.ascending;
    const key = this.sortColumn?.key;
    return key ? d3.sort(rows, (a, b) => order(key(a), key(b))) : rows;
  }

  draw() {
    this.headings.forEach((heading, index) => {
      heading.ariaSort = this.columns[index] !== this.sortColumn ? null : this.descending ? "descending" : "ascending";
    });
    const folds = this.rows.some((row) => row.children?.length);
    const lines = [];
    const add = (row, depth) => {
      const cells = this.columns.map((column) => column.cell(row));
      if (folds) cells[0] = el("div.branch", { style: { marginLeft: `${16 * depth}px` } }, this.twisty(row, lines.length), el("div", cells[0]));
      lines.push(el("tr", cells.map((cell, index) => el(`td${cellClasses(this.columns[index])}`, cell))));
      if (row.isOpen) for (const child of this.sorted(row.children)) add(child, depth + 1);
    };
    for (const row of this.sorted(this.rows).slice(0, this.shown)) add(row, 0);
    this.body.replaceChildren(...lines);
    this.footer.hidden = this.rows.length <= this.shown;
    this.count.textContent = `${countText(this.shown)} of ${plural(this.rows.length, "row")}`;
  }

  twisty(row, index) {
    if (!row.children?.length) return el("span.twisty");
    const toggle = () => {
      row.isOpen = !row.isOpen;
      this.draw();
      this.focusRow(index);
    };
    const about = { type: "button", onclick: toggle, ariaExpanded: Boolean(row.isOpen), ariaLabel: plural(row.children.length, "row") };
    return el("button.plain.twisty", about, row.isOpen ? "\u25be" : "\u25b8");
  }
}

const cellClasses = (column) => ["number", "bar", "wide", "optional"].map((flag) => (column[flag] ? `.${flag}` : "")).join("");

/** A sortable column of figures, blank where there is none. */
function numberColumn(title, key, format, more = {}) {
  return { title, key, number: true, cell: (row) => (key(row) ? format(key(row)) : ""), ...more };
}

/** One row for those that are alike, which opens to show them all: the first, with the sums of `fields`. */
function foldedRow(alike, fields, numbered) {
  if (alike.length === 1) return alike[0];
  const row = { ...alike[0], children: alike };
  for (const field of fields) row[field] = d3.sum(alike, (each) => each[field]);
  if (numbered) row[numbered] = sharedName(alike.map((each) => each[numbered]));
  return row;
}

const timesBadge = (row) => row.children && el("span.badge", `\u00d7${countText(row.children.length)}`);
