// A scrolling grid of sections. Only the tiles near the window exist, so the number of images does not matter.

const TILE = 140; // the least width, in pixels
const NARROW_TILE = 100;
const NARROW = 600;
const GAP = 10;
const CAPTION = 28;
const HEADING = 52;
const MARGIN = 300; // beyond the window
const FOLDED_LINES = 2;

class Grid {
  sections = [];
  rows = []; // those that are not folded away, in order
  unfolded = new Set();
  nodes = new Map();

  // `parts` makes and updates the nodes: tile(row), heading(section), paintTile(node, row), paintHeading(node, section).
  constructor(scroller, parts) {
    this.scroller = scroller;
    this.lines = scroller.firstElementChild;
    this.parts = parts;
    scroller.addEventListener("scroll", () => this.draw());
    new ResizeObserver(() => this.show(this.sections)).observe(scroller);
  }

  show(sections) {
    const width = this.lines.clientWidth;
    this.columns = Math.max(1, Math.floor((width + GAP) / ((width < NARROW ? NARROW_TILE : TILE) + GAP)));
    this.across = (width + GAP) / this.columns;
    this.down = this.across + CAPTION;
    this.sections = sections;
    let top = 0;
    for (const section of sections) {
      const isGroup = "key" in section;
      section.canFold = isGroup && sections.length > 1 && section.rows.length > FOLDED_LINES * this.columns;
      section.isFolded = section.canFold && !this.unfolded.has(section.key);
      section.shown = section.isFolded ? section.rows.slice(0, FOLDED_LINES * this.columns) : section.rows;
      section.top = top;
      section.tilesTop = top + (isGroup ? HEADING : GAP / 2);
      top = section.bottom = section.tilesTop + Math.ceil(section.shown.length / this.columns) * this.down;
    }
    this.rows = sections.flatMap((section) => section.shown);
    this.lines.style.height = `${top}px`;
    this.draw();
  }

  draw() {
    const from = this.scroller.scrollTop - MARGIN;
    const to = this.scroller.scrollTop + this.scroller.clientHeight + MARGIN;
    const unused = new Map(this.nodes);
    const node = (key, make) => {
      if (!unused.delete(key)) this.nodes.set(key, this.lines.appendChild(make()));
      return this.nodes.get(key);
    };
    for (const section of this.sections.filter(({ top, bottom }) => bottom > from && top < to)) {
      if ("key" in section) {
        const heading = node(section.key, () => this.parts.heading(section));
        heading.style.cssText = `top: ${section.top}px; height: ${HEADING}px`;
        this.parts.paintHeading(heading, section);
      }
      const first = Math.max(0, Math.floor((from - section.tilesTop) / this.down)) * this.columns;
      const end = Math.min(section.shown.length, Math.ceil((to - section.tilesTop) / this.down) * this.columns);
      for (let place = first; place < end; place++) {
        const row = section.shown[place];
        const tile = node(row, () => this.parts.tile(row));
        const left = (place % this.columns) * this.across;
        tile.style.cssText = `top: ${this.topOf(section, place)}px; left: ${left}px; width: ${this.across - GAP}px`;
        this.parts.paintTile(tile, row);
      }
    }
    unused.forEach((_, key) => this.nodes.delete(key));
    unused.forEach((stale) => stale.remove());
  }

  topOf(section, place) {
    return section.tilesTop + Math.floor(place / this.columns) * this.down;
  }

  // Scroll just far enough to show this row, with a little of its surroundings.
  reveal(row) {
    const section = this.sections.find(({ shown }) => shown.includes(row));
    if (!section) return;
    const top = this.topOf(section, section.shown.indexOf(row));
    const least = top + this.down + HEADING - this.scroller.clientHeight;
    this.scroller.scrollTop = Math.min(top - HEADING, Math.max(least, this.scroller.scrollTop));
  }

  // The row so many places on from this one, stopping at the ends.
  beside(row, places) {
    const place = this.rows.indexOf(row);
    return this.rows[place < 0 ? 0 : Math.max(0, Math.min(this.rows.length - 1, place + places))];
  }

  between(one, other) {
    const places = [this.rows.indexOf(one), this.rows.indexOf(other)].filter((place) => place >= 0);
    return this.rows.slice(Math.min(...places), Math.max(...places) + 1);
  }
}
