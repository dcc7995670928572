/** Written into the SVG ahead of the script. */
declare const LAYOUT: { width: number; margin: number; character: number };
