// Where a view's `row` lies among the products of its whole tensor, or of one expert's share of it.
#macro column(view, row)
  #if view.run == view.stride
({{view.column + view.first}} + {{row}})
  #else
({{view.column + view.first}} + ({{row}}) / {{view.run}} * {{view.stride}} + ({{row}}) % {{view.run}})
  #endif
#endmacro
