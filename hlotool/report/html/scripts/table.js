// A table that shows a page of rows at a time, so that ten thousand cost no more than ten.

/** A column has a `title`, a `cell(row)`, and optionally a `width`, a sort `key(row)`, `number` and `hover(row)`. */
class Table {
  constructor(columns, rows, { pageSize = 15, sortBy = null } = {}) {
    Object.assign(this, { columns, pageSize, shown: pageSize, descending: true });
    this.sortColumn = columns.find((column) => column.title === sortBy);
    this.headings = columns.map((column) => el(
      column.number ? "th.number" : "th",
      { scope: "col", style: { width: column.width ? `${column.width}px` : "" } },
      column.key ? button(column.title, () => this.sort(column), ".plain") : column.title,
    ));
    this.body = el("tbody");
    this.footer = el("div.toolbar");
    this.element = el("div", el("div.scroller", el("table", el("thead", el("tr", this.headings)), this.body)), this.footer);
    this.show(rows);
  }

  show(rows, shown = this.pageSize) {
    Object.assign(this, { rows, shown });
    this.draw();
  }

  sort(column) {
    this.descending = column === this.sortColumn ? !this.descending : Boolean(column.number);
    this.sortColumn = column;
    this.draw();
  }

  draw() {
    const { columns, sortColumn } = this;
    const order = this.descending ? d3.descending : d3.ascending;
    const rows = sortColumn ? d3.sort(this.rows, (a, b) => order(sortColumn.key(a), sortColumn.key(b))) : this.rows;
    this.headings.forEach((heading, index) => {
      heading.ariaSort = columns[index] !== sortColumn ? null : this.descending ? "descending" : "ascending";
    });
    this.body.replaceChildren(...rows.slice(0, this.shown).map((row) => el("tr", columns.map((column) => (
      el(column.number ? "td.number" : "td", { title: column.hover?.(row) ?? "" }, column.cell(row))
    )))));
    this.footer.hidden = rows.length <= this.shown;
    this.footer.replaceChildren(
      button("Show more", () => this.show(this.rows, this.shown + 100)),
      el("span.muted", `${countText(this.shown)} of ${countText(rows.length)}`),
    );
  }
}

/** A sortable column of figures, blank where there is none. */
function numberColumn(title, key, format, width = 92) {
  return { title, key, width, number: true, cell: (row) => (key(row) ? format(key(row)) : "") };
}
